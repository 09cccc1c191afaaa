"""Parsing an answer with no model and no server."""

import json

import pytest

from tests.helpers.servers import json_or_text

for package in "llguidance", "pydantic", "starlette":
    pytest.importorskip(package)

from nvfp4._server.dialects.choice import dialects_for  # noqa: E402
from nvfp4._server.dialects.parser import Parser  # noqa: E402
from nvfp4._server.dialects.schemas import Parameters  # noqa: E402
from nvfp4._server.events import Arguments, CallStart, End, Text, Thought  # noqa: E402


def parser_for(schemas, shown="", markers=("<think>", "</think>"), **options):
    """`shown` is a template's text for a call. With none, every dialect is read."""
    tools = {name: Parameters(schema) for name, schema in schemas.items()}
    return Parser(dialects_for(shown), tools, markers, **options)


def parse(pieces, schemas, *, is_cut=False, **options):
    """The thought, the content, the calls and why it ended. Arguments that are not JSON stay text."""
    parser = parser_for(schemas, **options)
    return fold([*(event for piece in pieces for event in parser.feed(piece)), *parser.finish(is_cut=is_cut)])


def fold(events):
    *events, end = events
    assert isinstance(end, End)
    assert all(each.text for each in events if not isinstance(each, CallStart))
    texts = ["".join(each.text for each in events if isinstance(each, kind)) for kind in (Thought, Text)]
    calls = []
    for event in events:
        if isinstance(event, CallStart):
            calls.append([event.name, ""])
        elif isinstance(event, Arguments):
            calls[-1][1] += event.text
    return *texts, [(name, json_or_text(arguments)) for name, arguments in calls], end.reason


def xml_call(name, **arguments):
    parameters = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in arguments.items())
    return f"<tool_call>\n<function={name}>\n{parameters}</function>\n</tool_call>"


def json_call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"
