"""What every part of the format shares: how names match, and how a mistake finds its line."""

from __future__ import annotations

import difflib
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any, ClassVar, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from emulator.network.cluster import Cluster
from emulator.scenario import limits
from emulator.scenario.document import Table, Unreadable, one_line
from emulator.scenario.mesh import Mesh

M = TypeVar("M", bound=BaseModel)


class Mistake(ValueError):
    """`keys` lead from the value being checked to the one at fault."""

    def __init__(self, cause: str, *keys: str | int) -> None:
        super().__init__(cause)
        self.keys = keys


@dataclass
class Scope:
    """What has been declared by the time that a value is checked."""

    world: int = limits.WORLD
    nodes: int = 1
    cluster: Cluster | None = None
    has_steps: bool = False
    groups: dict[str, tuple[int, ...]] = field(default_factory=dict)
    mesh: Mesh = field(default_factory=Mesh)
    names: set[str] = field(default_factory=set)  # of the steps' results
    # For steps that came from Python: each as a line of text, in place of a file's.
    listing: list[str] = field(default_factory=list)


def fold_case(name: object) -> str:
    return str(name).strip().lower().replace("-", "_")


def shown(value: object) -> str:
    text = (
        "nothing" if value is None else repr(value) if isinstance(value, str) else one_line(value)
    )
    return text if len(text) <= 60 else f"{text[:57]}..."


def unknown(noun: str, name: object, known: Collection[str]) -> str:
    folded = {fold_case(each): each for each in known}
    if close := difflib.get_close_matches(fold_case(name), folded, n=1):
        return f"unknown {noun} {shown(name)}; did you mean {folded[close[0]]!r}?"
    choices = f"choose from {', '.join(sorted(known))}" if known else "none is declared before it"
    return f"unknown {noun} {shown(name)}; {choices}"


class Model(BaseModel):
    """Keys match in any letter case, and an empty value stands for an empty mapping."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, use_attribute_docstrings=True, defer_build=True
    )
    noun: ClassVar[str] = "key"
    short_form: ClassVar[str | None] = None  # the key that a bare value is taken for

    @classmethod
    def __get_pydantic_json_schema__(cls, core: Any, handler: Any) -> Any:
        schema = handler(core)
        full = handler.resolve_ref_schema(schema)
        for each in full["properties"].values():
            each.pop("title", None)
        if not full.get("required"):
            full["type"] = ["object", "null"]
        if cls.short_form is not None:
            short = full["properties"][cls.short_form]
            full["anyOf"] = [{"type": full.pop("type")}, short]
        return schema

    @classmethod
    def keys(cls) -> list[str]:
        return [spec.alias or name for name, spec in cls.model_fields.items()]

    @model_validator(mode="before")
    @classmethod
    def _match_names(cls, data: Any) -> Any:
        if not isinstance(data, dict | None) and cls.short_form is not None:
            return {cls.short_form: data}
        if not isinstance(data, dict | None):
            raise Mistake(f"expected keys and values, as in {{key: value}}, not {shown(data)}")
        table, known = Table(), cls.keys()
        for key, value in (data or {}).items():
            name = fold_case(key)
            if name in table:
                raise Mistake(f"{name!r} is given twice", key)
            if name not in known and cls.model_config["extra"] == "forbid":
                raise Mistake(unknown(cls.noun, key, known), key)
            table[name] = value
        return table


def check(model: type[M], data: Any, scope: Scope) -> M:
    """Raises Unreadable for the first mistake in the file."""
    try:
        return model.model_validate(data, context=scope)
    except ValidationError as failure:
        errors = [_place(data, error) for error in failure.errors()]
        raise min(errors, key=lambda error: error.line) from None


def _place(data: Any, error: Any) -> Unreadable:
    keys, cause = error["loc"], error.get("ctx", {}).get("error")
    if cause is not None:
        return at(data, str(cause), *keys, *getattr(cause, "keys", ()))
    if error["type"] == "missing":
        return at(data, f"{keys[-1]!r} is missing", *keys[:-1])
    expected = _EXPECTED.get(error["type"].partition("_")[0], error["msg"].lower())
    expected = expected.removeprefix("input should be ")
    return at(data, f"expected {expected}, not {shown(error['input'])}", *keys)


_EXPECTED = {
    "list": "a list",
    "tuple": "a list",
    "dict": "keys and values",
    "bool": "true or false",
    "string": "well-formed text",
}


def at(data: Any, cause: str, *keys: str | int) -> Unreadable:
    """An error on the line that these keys lead to."""
    line, path = getattr(data, "line", 0), ""
    for key in keys:
        if isinstance(data, dict):
            alike = (each for each in data if fold_case(each) == fold_case(key))
            key = key if key in data else next(alike, key)
            if key not in data:
                break
        elif not (isinstance(data, list) and isinstance(key, int) and key < len(data)):
            break
        place = getattr(data, "places", {}).get(key)
        line, data = place.line if place else line, data[key]
        path += f"[{key}]" if isinstance(key, int) else f".{key}"
    where = f"{path.lstrip('.')[-80:]}: " if path else ""
    return Unreadable(line, where + cause)
