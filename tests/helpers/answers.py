"""Checks of a model's answers and of its pages."""

import numpy as np

from tests.helpers.waiting import wait_until


def ids_of(tokens):
    return [token.id for token in tokens]


def text_of(tokens):
    return "".join(token.text for token in tokens)


def limit_memory(model, pages):
    """Leaves the model memory for that many pages, beside one sequence's state."""
    pool, state = model._engine.cache.pool, model._runner.layout.state_pages
    model._runner.room = lambda: pages + state - pool.referenced - len(pool.free)


def assert_no_page_is_held(model):
    """It waits, since the engine lets go of a request just after its consumer has seen it end."""
    cache = model._engine.cache
    wait_until(lambda: not (model._engine._open or cache.held), seconds=5)
    assert_only_the_prefix_cache_has_pages(cache)


def assert_only_the_prefix_cache_has_pages(cache):
    on_device, on_host = (
        [page for entry in store.entries.values() for page in entry.pages] for store in (cache.prefixes, cache.host)
    )
    for pool, kept in (cache.pool, on_device), (cache.host.pool, on_host):
        assert [each.references for each in kept] == [1] * pool.referenced
        assert not any(each.references for each in pool.free)
        assert len({*kept, *pool.free}) == len(kept) + len(pool.free)
    assert set(cache.prefixes.evictable) == set(cache.prefixes.entries)
    assert cache.kept == len(on_device) <= cache.budget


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


def watch(model):
    """Gives a list that will have the tokens of each segment, for each batch that runs."""
    batches, run = [], model._runner.run

    def record(batch, *rest):
        batches.append([each.stop - each.start for each in batch])
        return run(batch, *rest)

    model._runner.run = record
    return batches
