"""What all parts of the format share: how keys match, and how an error is traced to its line."""

from __future__ import annotations

import difflib
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any, ClassVar, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from emulator.network.cluster import Cluster
from emulator.scenario import limits
from emulator.scenario.document import DocumentError, LocatedDict, one_line
from emulator.scenario.mesh import Mesh

M = TypeVar("M", bound=BaseModel)


class BadValue(ValueError):
    """`keys` is the path from the value that is being validated to the wrong value inside it."""

    def __init__(self, cause: str, *keys: str | int) -> None:
        super().__init__(cause)
        self.keys = keys


@dataclass
class Scope:
    """What the scenario has declared so far. Validators get it as pydantic's context."""

    world: int = limits.WORLD
    nodes: int = 1
    cluster: Cluster | None = None
    has_steps: bool = False
    groups: dict[str, tuple[int, ...]] = field(default_factory=dict)
    mesh: Mesh = field(default_factory=Mesh)
    names: set[str] = field(default_factory=set)  # of the steps' results
    # Steps given as Python data have no file, so each is written out here as a line of source.
    listing: list[str] = field(default_factory=list)


def the_one_given(**values: object) -> str | None:
    """Of keys that exclude each other, returns the one that has a value."""
    given = [key for key, value in values.items() if value is not None]
    if len(given) > 1:
        raise BadValue(f"give `{given[0]}` or `{given[1]}`, not both", given[1])
    return given[0] if given else None


def fold_case(name: object) -> str:
    return str(name).strip().lower().replace("-", "_")


def shown(value: object) -> str:
    """Quotes a user's value in an error message."""
    if value is None:
        return "nothing"
    text = repr(value) if isinstance(value, str) else one_line(value)
    return text if len(text) <= 60 else f"{text[:57]}..."


def unknown(noun: str, name: object, known: Collection[str]) -> str:
    folded = {fold_case(choice): choice for choice in known}
    if close := difflib.get_close_matches(fold_case(name), folded, n=1):
        return f"unknown {noun} {shown(name)}; did you mean {folded[close[0]]!r}?"
    choices = f"choose from {', '.join(sorted(known))}" if known else "none is declared before it"
    return f"unknown {noun} {shown(name)}; {choices}"


class ScenarioModel(BaseModel):
    """Keys match in any letter case, and an empty value stands for an empty mapping."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, use_attribute_docstrings=True, defer_build=True
    )
    noun: ClassVar[str] = "key"  # what an error calls an unknown key
    short_form: ClassVar[str | None] = None  # the key that a bare value stands for

    @classmethod
    def __get_pydantic_json_schema__(cls, core: Any, handler: Any) -> Any:
        schema = handler(core)
        full = handler.resolve_ref_schema(schema)
        for of_key in full["properties"].values():
            of_key.pop("title", None)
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
            raise BadValue(f"expected keys and values, as in {{key: value}}, not {shown(data)}")
        folded, known = LocatedDict(), cls.keys()
        for key, value in (data or {}).items():
            name = fold_case(key)
            if name in folded:
                raise BadValue(f"{name!r} is given twice", key)
            if name not in known and cls.model_config["extra"] == "forbid":
                raise BadValue(unknown(cls.noun, key, known), key)
            folded[name] = value
        return folded


def check(model: type[M], data: Any, scope: Scope) -> M:
    """Validates the data. If it has errors, raises the one that comes first in the file."""
    try:
        return model.model_validate(data, context=scope)
    except ValidationError as failure:
        errors = [_document_error(data, error) for error in failure.errors()]
        raise min(errors, key=lambda error: error.line) from None


def _document_error(data: Any, error: Any) -> DocumentError:
    keys, cause = error["loc"], error.get("ctx", {}).get("error")
    if cause is not None:
        return error_at(data, str(cause), *keys, *getattr(cause, "keys", ()))
    if error["type"] == "missing":
        return error_at(data, f"{keys[-1]!r} is missing", *keys[:-1])
    expected = _EXPECTED.get(error["type"].partition("_")[0], error["msg"].lower())
    expected = expected.removeprefix("input should be ")
    return error_at(data, f"expected {expected}, not {shown(error['input'])}", *keys)


_EXPECTED = {
    "list": "a list",
    "tuple": "a list",
    "dict": "keys and values",
    "bool": "true or false",
    "string": "well-formed text",
}


def error_at(data: Any, cause: str, *keys: str | int) -> DocumentError:
    """Returns an error that names the path of these keys, and the line that it leads to."""
    line, path = getattr(data, "line", 0), ""
    for key in keys:
        if isinstance(data, dict):
            spellings = (written for written in data if fold_case(written) == fold_case(key))
            key = key if key in data else next(spellings, key)
            if key not in data:
                break
        elif not (isinstance(data, list) and isinstance(key, int) and key < len(data)):
            break
        position = getattr(data, "positions", {}).get(key)
        line, data = position.line if position else line, data[key]
        path += f"[{key}]" if isinstance(key, int) else f".{key}"
    where = f"{path.lstrip('.')[-80:]}: " if path else ""
    return DocumentError(line, where + cause)
