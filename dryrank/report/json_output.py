"""Writing the classes of schema.py as JSON.

pydantic's own writer holds the whole text in memory, and refuses the lone surrogates that a rank's
output may have.
"""

from __future__ import annotations

import json
from collections.abc import Iterator
from typing import Any

from dryrank.report.records import ResultPart

_ITEMS_AT_ONCE = 256


def as_dict(part: ResultPart) -> dict[str, Any]:
    return {key: _as_plain_data(value) for key, value in _fields(part).items()}


def render_json(part: ResultPart) -> Iterator[bytes]:
    """Yields pieces, so that the text of a large world is never in memory as a whole."""
    yield from (piece.encode() for piece in _pieces(part))
    yield b"\n"


def _fields(part: ResultPart) -> dict[str, Any]:
    fields = vars(part)
    if omitted := part.OMITTED_IF_NONE:
        return {k: v for k, v in fields.items() if v is not None or k not in omitted}
    return fields


def _as_plain_data(value: Any) -> Any:
    if isinstance(value, list):
        return [_as_plain_data(item) for item in value]
    return as_dict(value) if isinstance(value, ResultPart) else value


def _pieces(value: Any) -> Iterator[str]:
    if isinstance(value, ResultPart):
        for index, (key, item) in enumerate(_fields(value).items()):
            yield f'{", " if index else "{"}"{key}": '
            yield from _pieces(item)
        yield "}"
    elif isinstance(value, list) and len(value) > _ITEMS_AT_ONCE:
        for start in range(0, len(value), _ITEMS_AT_ONCE):
            items = json.dumps(value[start : start + _ITEMS_AT_ONCE], default=_fields)
            yield (", " if start else "[") + items[1:-1]
        yield "]"
    elif isinstance(value, list) and value and isinstance(value[0], ResultPart):
        for index, item in enumerate(value):
            yield ", " if index else "["
            yield from _pieces(item)
        yield "]"
    else:
        yield json.dumps(value)
