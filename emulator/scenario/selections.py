"""Sets of ranks as they are written: by number, or by coordinates in the mesh."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from typing import Annotated, NamedTuple

from emulator.model.rank_set import RankSet
from emulator.scenario.base import Mistake, Scope, fold_case, shown
from emulator.scenario.values import Reads, declared, number, whole

ENDS = {"first": 0, "last": -1}


class Position(NamedTuple):
    """A member by its place in a group, which lets every rank name one of its own group."""

    place: int  # -1 for the last
    dimension: str | None = None  # if it was written as a coordinate


def rank(value: object, scope: Scope) -> int:
    if _coordinates(value) is not None:
        if len(found := ranks(value, scope)) != 1:
            raise Mistake(f"expected one rank, and {shown(value)} selects {len(found):,}")
        return found[0]
    read = whole(value, -math.inf, math.inf)
    if not 0 <= read < scope.world:
        raise Mistake(f"rank {read} is out of range: the world has ranks 0 to {scope.world - 1}")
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
                found.update(_span(rank(span[1], scope), rank(span[2], scope), part))
            elif number(part) is None:
                raise Mistake(f"expected ranks such as 2, [0, 1], 0-3 or all, not {shown(value)}")
            else:
                found.add(rank(part, scope))
    return RankSet(sorted(found))


def some_ranks(value: object, scope: Scope) -> tuple[int, ...]:
    if not (found := ranks(value, scope)):
        raise Mistake("name at least one rank")
    return found


def member(value: object, scope: Scope) -> int | Position:
    """A root or a peer."""
    if isinstance(value, str) and fold_case(value) in ENDS:
        return Position(ENDS[fold_case(value)])
    coordinates = _coordinates(value)
    if coordinates is None or len(coordinates) != 1 or len(scope.mesh.sizes) == 1:
        return rank(value, scope)
    ((dimension, places),) = _along_dimensions(coordinates, scope).items()
    if len(places) != 1:
        raise Mistake(f"expected one member, and {shown(value)} selects {len(places):,}")
    return Position(places[0], dimension)


def is_a_member(value: object) -> bool:
    """Whether it is meant for `member`."""
    return number(value) is not None or fold_case(value) in ENDS or bool(_coordinates(value))


def _span(first: int, last: int, written: object) -> range:
    if first > last:
        raise Mistake(f"the range {shown(written)} runs backwards")
    return range(first, last + 1)


def _coordinates(value: object) -> Mapping[str, object] | None:
    """A mapping cannot be a key, so `pipeline=0 tensor=1-3` says the same as one."""
    if isinstance(value, dict):
        return value
    if not isinstance(value, str) or "=" not in value:
        return None
    before, *parts = re.split(r"(?:^|[\s,])([^\s,=]+)\s*=", value)
    names = parts[::2]
    if before.strip() or len(set(names)) < len(names):
        raise Mistake(f"expected coordinates such as pipeline=0 tensor=1-3, not {shown(value)}")
    return {name: places.strip(" ,") for name, places in zip(names, parts[1::2], strict=True)}


def _along_dimensions(written: Mapping[str, object], scope: Scope) -> dict[str, list[int]]:
    sizes, found = scope.mesh.sizes, {}
    if not (sizes and written):
        reason = "" if sizes else "; coordinates need a `mesh`"
        raise Mistake(
            f"expected ranks such as 2, [0, 1], 0-3 or all, not {shown(dict(written))}{reason}"
        )
    for key, value in written.items():
        try:
            if (dimension := declared("dimension", key, sizes)) in found:
                raise Mistake(f"{dimension!r} is given twice")
            found[dimension] = _places(value, dimension, sizes[dimension])
        except Mistake as mistake:
            raise Mistake(str(mistake), key) from None
    return found


def _places(value: object, dimension: str, size: int) -> list[int]:
    def place(word: object) -> int:
        if fold_case(word) in ENDS:
            return ENDS[fold_case(word)] % size
        if number(word) is None:
            example = "0, 1-3, first, last or `not last`"
            raise Mistake(f"expected coordinates such as {example}, not {shown(value)}")
        if not 0 <= (read := whole(word, -math.inf)) < size:
            raise Mistake(f"{read} is out of range: {dimension!r} goes from 0 to {size - 1}")
        return read

    negated = re.fullmatch(r"(?i)\s*not\s+(.*)", value) if isinstance(value, str) else None
    found: set[int] = set()
    for item in [negated[1]] if negated else value if isinstance(value, list) else [value]:
        for part in item.split(",") if isinstance(item, str) else [item]:
            if fold_case(part) == "all":
                found.update(range(size))
            elif span := re.fullmatch(r"\s*(\w+)\s*-\s*(\w+)\s*", str(part)):
                found.update(_span(place(span[1]), place(span[2]), part))
            else:
                found.add(place(part))
    return sorted(set(range(size)) - found if negated else found)


def _takers(value: object, scope: Scope) -> tuple[int, ...]:
    """A pipeline may have one stage, and then none that is not the last."""
    return (some_ranks if _coordinates(value) is None else ranks)(value, scope)


_BY_COORDINATES = {"type": "object", "minProperties": 1}
RANKS_SCHEMA = {
    "type": ["integer", "string", "array", "object"],
    "items": {"type": ["integer", "string", "object"]},
}
_RANK_SCHEMAS = [{"type": "integer", "minimum": 0}, _BY_COORDINATES]


def member_schema(*words: str) -> dict[str, object]:
    return {"anyOf": [*_RANK_SCHEMAS, {"enum": [*ENDS, *words]}]}


Rank = Annotated[int, Reads(rank, {"anyOf": _RANK_SCHEMAS})]
Ranks = Annotated[tuple[int, ...], Reads(some_ranks, RANKS_SCHEMA)]
Takers = Annotated[tuple[int, ...], Reads(_takers, RANKS_SCHEMA)]
Root = Annotated[int | Position, Reads(member, member_schema())]
