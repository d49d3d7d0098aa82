"""The scenario as a whole."""

from __future__ import annotations

import json
import re
from typing import Annotated, Any

from pydantic import ConfigDict, Field, model_validator

from emulator.backends.registry import BACKEND_NAMES, name_among
from emulator.model.active_nodes import NodeRange
from emulator.model.job import MOST_GPUS, MOST_RESTARTS, Isolation
from emulator.scenario import limits, values
from emulator.scenario.base import BadValue, ScenarioModel, Scope, fold_case, shown, the_one_given
from emulator.scenario.cluster import WrittenCluster
from emulator.scenario.document import as_typed
from emulator.scenario.expectations import BackendName, Code, Expect, one_or_list_of
from emulator.scenario.faults import FaultEntry
from emulator.scenario.selections import Ranks
from emulator.scenario.steps import Step
from emulator.scenario.values import Fraction, ParsedBy, Text, Timeout

FORMAT = 1
# What `dryrank compare` can be told to ignore.
ASPECTS = ("status", "error", "values", "stdout", "operations", "outcome")


def _variables(value: object, _: Scope) -> dict[str, str]:
    if not isinstance(value, dict):
        raise BadValue(f"expected variables, as in {{NAME: value}}, not {shown(value)}")
    for name in value:
        typed = as_typed(value, name)
        if not name or {"=", "\0"} & set(name):
            raise BadValue("not a valid name for an environment variable", name)
        if not isinstance(typed, str | None) or "\0" in (typed or ""):
            raise BadValue(f"expected text, not {shown(typed)}", name)
    return {name: as_typed(value, name) or "" for name in value}


def _arguments(value: object, _: Scope) -> object:
    if not isinstance(value, list):
        raise BadValue(f"expected a list, as in [--epochs, 3], not {shown(value)}")
    return value


def _mesh(value: object, _: Scope) -> dict[str, int | None]:
    if not (isinstance(value, dict) and value):
        raise BadValue(f"expected sizes by name, as in {{data: 4, tensor: 2}}, not {shown(value)}")
    if len(value) > limits.DIMENSIONS:
        raise BadValue(f"more than the limit of {limits.DIMENSIONS} dimensions")
    sizes: dict[str, int | None] = {}
    for name, size in value.items():
        is_inferred = size is None or values.number(size) == -1 or fold_case(size) == "auto"
        try:
            if is_inferred and None in sizes.values():
                raise BadValue("only one size can be left to be inferred")
            if not re.fullmatch(r"[^\s,=]+", name):
                raise BadValue("a dimension's name is one word")
            if fold_case(name) in map(fold_case, sizes):
                raise BadValue(f"{name!r} is given twice")
            name = values.new_group_name(name, Scope())
            sizes[name] = None if is_inferred else values.integer(size, 1, limits.WORLD)
        except BadValue as error:
            raise BadValue(str(error), name) from None
    return sizes


def _nodes(value: object, _: Scope) -> NodeRange:
    if (nodes := NodeRange.read(value)) is None:
        raise BadValue(f"expected a number from 1, or a range such as 1:4, not {shown(value)}")
    values.integer(nodes.most, 1, limits.WORLD)
    return nodes


_ISOLATIONS = [isolation.value for isolation in Isolation]
_SIZE = {"anyOf": [{"type": "integer", "minimum": 1}, {"enum": [-1, "auto", None]}]}
_NODES = {"type": ["integer", "string", "array"]}
_MESH = {"type": "object", "minProperties": 1, "additionalProperties": _SIZE}


class HeaderSection(ScenarioModel):
    """The keys that must be known before the rest can be validated."""

    model_config = ConfigDict(extra="ignore")

    version: Annotated[int, values.versions(FORMAT)] = FORMAT
    world: Annotated[int, values.integers(1, limits.WORLD)] | None = None
    """The number of ranks. It follows from `mesh` or `cluster` when left out."""
    mesh: Annotated[dict[str, int | None], ParsedBy(_mesh, _MESH)] | None = None
    """The sizes of named dimensions, outermost first. One may be `auto`."""
    nodes: Annotated[NodeRange, ParsedBy(_nodes, _NODES)] | None = None
    """How many the ranks are spread over. With MIN:MAX, a restart goes on without lost nodes."""
    cluster: WrittenCluster | None = None


class GroupsSection(ScenarioModel):
    model_config = ConfigDict(extra="ignore")

    groups: dict[values.NewGroupName, Ranks] | None = None
    """Subgroups for steps, by name. Every rank creates them at the start, in this order."""


class Scenario(GroupsSection, HeaderSection):
    """Who runs what, what goes wrong, and what should come of it."""

    model_config = ConfigDict(extra="forbid", title="dryrank scenario")

    schema_address: Text | None = Field(None, alias="$schema")
    name: Text | None = None
    description: Text | None = None
    backend: BackendName | None = None
    backends: Annotated[tuple[str, ...], one_or_list_of("backend", [*BACKEND_NAMES])] | None = None
    """The backends that it is for. On any other it is skipped. Default: all."""
    gpus: Annotated[int, values.integers(0, MOST_GPUS)] | None = None
    """Virtual GPUs on each node. Default: one for each rank, and none with gloo."""
    gpu_memory: values.MemorySize | None = None
    """Of each virtual GPU, such as 16GiB. Default: that of the cluster's GPU."""
    timeout: Timeout | None = None
    """Of the default group, and of other groups that are given none."""
    seed: Annotated[int, values.integers(-(2**63))] = 0
    env: Annotated[dict[str, str], ParsedBy(_variables, {"type": "object"})] | None = None
    steps: list[Step] | None = None
    script: Text | None = None
    """A path, relative to this file."""
    entry: Text | None = None
    """module:function, called with the rank and `args`. The module may lie beside this file."""
    args: Annotated[Any, ParsedBy(_arguments, {"type": "array"})] | None = None
    teardown: bool | None = None
    """Whether one rank's failure ends the others. Default: only for scripts, and with restarts."""
    max_restarts: Annotated[int, values.integers(0, MOST_RESTARTS)] | None = None
    """How often all ranks are started anew after a failure, as by torchrun. Default: 0."""
    isolation: Annotated[str, values.one_of("isolation", _ISOLATIONS)] | None = None
    data: bool = True
    """With false, steps have no tensors, and a program's large tensors have only shapes."""
    max_steps: Annotated[int, values.integers(1)] | None = None
    """Each rank of a script or an entry ends after this many optimizer steps."""
    faults: list[FaultEntry] | None = None
    expect: Expect | None = None
    ignore: list[Code] | None = None
    """Codes of findings to silence."""
    time_scale: Fraction = 1
    """On hardware, timeouts and sleeps are this much of their length."""
    varies: list[Annotated[str, values.one_of("aspect", ASPECTS)]] | None = None
    """What differs from one real run to the next, and so may differ in `dryrank compare`."""

    @model_validator(mode="after")
    def _has_one_program(self) -> Scenario:
        if not the_one_given(steps=self.steps, script=self.script, entry=self.entry):
            raise BadValue("there is no program: give `steps`, `script` or `entry`")
        if self.steps is not None and self.args is not None:
            raise BadValue("`args` are for a script or an entry", "args")
        if self.steps is not None and self.max_steps is not None:
            raise BadValue("`max_steps` is for a script or an entry", "max_steps")
        return self

    @model_validator(mode="after")
    def _names_only_its_backends(self) -> Scenario:
        if self.backends == ():
            raise BadValue("name at least one backend, or leave the key out", "backends")
        named: dict[tuple[str, ...], str] = {("backend",): self.backend} if self.backend else {}
        for name in (self.expect and self.expect.backends) or ():
            named["expect", "backends", name] = name
        for keys, name in named.items():
            if self.backends and not name_among(name, self.backends):
                raise BadValue(f"{name} is not among the scenario's `backends`", *keys)
        return self


def json_schema() -> str:
    shared: dict[str, Any] = {}
    schema = _tidied(Scenario.model_json_schema(), shared)
    step, fault = schema["$defs"]["Step"], schema["$defs"]["FaultEntry"]
    del step["type"]
    step["anyOf"] = [{"type": "object", "minProperties": 1}, {"enum": Step.keys()}]
    fault.update(type="object", minProperties=1, maxProperties=1)
    schema["oneOf"] = [{"required": [program]} for program in ("steps", "script", "entry")]
    schema["$defs"] |= shared
    dialect = {"$schema": "https://json-schema.org/draft/2020-12/schema"}
    return json.dumps(dialect | schema, indent=1) + "\n"


def _tidied(schema: Any, shared: dict[str, Any]) -> Any:
    """Moves enums that many keys use into `shared`, and removes null options and defaults.

    Defaults are in the model's internal units, and editors would paste them into files.
    """
    if isinstance(schema, list):
        return [_tidied(item, shared) for item in schema]
    if not isinstance(schema, dict):
        return schema
    if name := schema.get("$comment"):  # `values.one_of` names its enum there
        shared[name] = {"enum": schema["enum"]}
        rest = {key: schema[key] for key in schema.keys() & {"description"}}
        return {"$ref": f"#/$defs/{name}", **rest}
    if len(options := schema.get("anyOf", ())) == 2 and options[1] == {"type": "null"}:
        return _tidied(options[0] | {k: v for k, v in schema.items() if k != "anyOf"}, shared)
    return {key: _tidied(value, shared) for key, value in schema.items() if key != "default"}
