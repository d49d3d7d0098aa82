"""Parses sets of ranks, which are written by number or by coordinates in the mesh."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from typing import Annotated, NamedTuple

from emulator.model.rank_set import RankSet
from emulator.scenario.base import BadValue, Scope, fold_case, shown
from emulator.scenario.values import ParsedBy, declared_name, integer, number

ENDS = {"first": 0, "last": -1}


class Position(NamedTuple):
    """A member by its index in a group, so that each rank can name a member of its own group."""

    place: int  # -1 for the last member
    dimension: str | None = None  # if it was written as a coordinate


def rank(value: object, scope: Scope) -> int:
    if _coordinates(value) is not None:
        if len(found := ranks(value, scope)) != 1:
            raise BadValue(f"expected one rank, and {shown(value)} selects {len(found):,}")
        return found[0]
    read = integer(value, -math.inf, math.inf)
    if not 0 <= read < scope.world:
        raise BadValue(f"rank {read} is out of range: the world has ranks 0 to {scope.world - 1}")
    return read


def ranks(value: object, scope: Scope) -> tuple[int, ...]:
    if (coordinates := _coordinates(value)) is not None:
        return scope.mesh.select(_along_dimensions(coordinates, scope))
    found: set[int] = set()
    for item in value if isinstance(value, list) else [value]:
        if _coordinates(item) is not None:
            found.update(ranks(item, scope))
            continue
        for part in item.split(",") if isinstance(item, str) else [item]:
            if fold_case(part) == "all":
                found.update(range(scope.world))
            elif span := re.fullmatch(r"\s*(\d+)\s*-\s*(\d+)\s*", str(part)):
                found.update(_inclusive_range(rank(span[1], scope), rank(span[2], scope), part))
            elif number(part) is None:
                raise BadValue(f"expected ranks such as 2, [0, 1], 0-3 or all, not {shown(value)}")
            else:
                found.add(rank(part, scope))
    return RankSet(sorted(found))


def nonempty_ranks(value: object, scope: Scope) -> tuple[int, ...]:
    if not (found := ranks(value, scope)):
        raise BadValue("name at least one rank")
    return found


def member(value: object, scope: Scope) -> int | Position:
    """Parses a root or a peer."""
    if isinstance(value, str) and fold_case(value) in ENDS:
        return Position(ENDS[fold_case(value)])
    coordinates = _coordinates(value)
    if coordinates is None or len(coordinates) != 1 or len(scope.mesh.sizes) == 1:
        return rank(value, scope)
    ((dimension, indices),) = _along_dimensions(coordinates, scope).items()
    if len(indices) != 1:
        raise BadValue(f"expected one member, and {shown(value)} selects {len(indices):,}")
    return Position(indices[0], dimension)


def looks_like_member(value: object) -> bool:
    return number(value) is not None or fold_case(value) in ENDS or bool(_coordinates(value))


def _inclusive_range(first: int, last: int, written: object) -> range:
    if first > last:
        raise BadValue(f"the range {shown(written)} runs backwards")
    return range(first, last + 1)


def _coordinates(value: object) -> Mapping[str, object] | None:
    """Returns None if the value is not coordinates.

    A YAML key cannot be a mapping, so text such as `pipeline=0 tensor=1-3` is accepted as well.
    """
    if isinstance(value, dict):
        return value
    if not isinstance(value, str) or "=" not in value:
        return None
    before, *parts = re.split(r"(?:^|[\s,])([^\s,=]+)\s*=", value)
    names = parts[::2]
    if before.strip() or len(set(names)) < len(names):
        raise BadValue(f"expected coordinates such as pipeline=0 tensor=1-3, not {shown(value)}")
    return {name: text.strip(" ,") for name, text in zip(names, parts[1::2], strict=True)}


def _along_dimensions(written: Mapping[str, object], scope: Scope) -> dict[str, list[int]]:
    sizes, found = scope.mesh.sizes, {}
    if not (sizes and written):
        reason = "" if sizes else "; coordinates need a `mesh`"
        raise BadValue(
            f"expected ranks such as 2, [0, 1], 0-3 or all, not {shown(dict(written))}{reason}"
        )
    for key, value in written.items():
        try:
            if (dimension := declared_name("dimension", key, sizes)) in found:
                raise BadValue(f"{dimension!r} is given twice")
            found[dimension] = _coordinates_along(value, dimension, sizes[dimension])
        except BadValue as mistake:
            raise BadValue(str(mistake), key) from None
    return found


def _coordinates_along(value: object, dimension: str, size: int) -> list[int]:
    def index(word: object) -> int:
        if fold_case(word) in ENDS:
            return ENDS[fold_case(word)] % size
        if number(word) is None:
            example = "0, 1-3, first, last or `not last`"
            raise BadValue(f"expected coordinates such as {example}, not {shown(value)}")
        if not 0 <= (read := integer(word, -math.inf)) < size:
            raise BadValue(f"{read} is out of range: {dimension!r} goes from 0 to {size - 1}")
        return read

    negated = re.fullmatch(r"(?i)\s*not\s+(.*)", value) if isinstance(value, str) else None
    found: set[int] = set()
    listed = negated[1] if negated else value
    for item in listed if isinstance(listed, list) else [listed]:
        for part in item.split(",") if isinstance(item, str) else [item]:
            if fold_case(part) == "all":
                found.update(range(size))
            elif span := re.fullmatch(r"\s*(\w+)\s*-\s*(\w+)\s*", str(part)):
                found.update(_inclusive_range(index(span[1]), index(span[2]), part))
            else:
                found.add(index(part))
    return sorted(set(range(size)) - found if negated else found)


def _participants(value: object, scope: Scope) -> tuple[int, ...]:
    """Coordinates may select no rank: `not last` is empty in a pipeline of one stage."""
    return (nonempty_ranks if _coordinates(value) is None else ranks)(value, scope)


_BY_COORDINATES = {"type": "object", "minProperties": 1}
RANKS_SCHEMA = {
    "type": ["integer", "string", "array", "object"],
    "items": {"type": ["integer", "string", "object"]},
}
_RANK_SCHEMAS = [{"type": "integer", "minimum": 0}, _BY_COORDINATES]


def member_schema(*words: str) -> dict[str, object]:
    return {"anyOf": [*_RANK_SCHEMAS, {"enum": [*ENDS, *words]}]}


Rank = Annotated[int, ParsedBy(rank, {"anyOf": _RANK_SCHEMAS})]
Ranks = Annotated[tuple[int, ...], ParsedBy(nonempty_ranks, RANKS_SCHEMA)]
Participants = Annotated[tuple[int, ...], ParsedBy(_participants, RANKS_SCHEMA)]
Root = Annotated[int | Position, ParsedBy(member, member_schema())]
