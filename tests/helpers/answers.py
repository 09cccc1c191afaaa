"""Checks of a model's answers and of its pages."""

import itertools

import numpy as np

from tests.helpers.waiting import wait_until


def ids_of(tokens):
    return [token.id for token in tokens]


def text_of(tokens):
    return "".join(token.text for token in tokens)


def limit_memory(model, pages):
    """To that many pages beside one sequence's state."""
    pool, state = model._scheduler.pool, model._runner.layout.state_pages
    model._runner.room = lambda: (
        pages + state * (1 - len(pool._snapshots)) - pool.held - len(pool._idle) - len(pool._blank)
    )


def assert_no_page_is_held(model):
    """The scheduler lets go of a request just after its reader has seen it end."""
    pool = model._scheduler.pool
    wait_until(lambda: not (model._scheduler._open or pool.held), seconds=5)
    assert all(each.holders == 0 for each in (*pool._named.values(), *pool._blank))
    assert set(pool._snapshots) <= set(pool._idle) == set(pool._named.values())
    pages = [*pool._idle, *pool._blank, *itertools.chain(*pool._snapshots.values())]
    assert len(set(pages)) == len(pages)


def logprob_errors(logprobs, ids, logits):
    """Each id has a row of logits, whose spread is the unit of its error."""
    logits = logits.astype(np.float64)
    wanted = logits[range(len(ids)), ids] - np.logaddexp.reduce(logits, axis=1)
    return np.abs(logprobs - wanted) / logits.std(axis=1)


def errors_of(model, prompt, tokens):
    """Of an answer's logprobs, against the logits of the whole."""
    ids = ids_of(tokens)
    logits = model.logits([*prompt, *ids])[len(prompt) - 1 : -1]
    return logprob_errors([token.logprob for token in tokens], ids, logits)
