"""Loads a scenario from a file or a dict, and a fault from `--fault`, or says what is wrong."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from emulator.errors import InputError
from emulator.model.faults.fault import Fault
from emulator.scenario import base, document, limits
from emulator.scenario import cluster as clusters
from emulator.scenario.base import BadValue, Scope
from emulator.scenario.cluster import ClusterKeys
from emulator.scenario.document import DocumentError
from emulator.scenario.faults import FaultEntry
from emulator.scenario.mesh import Mesh
from emulator.scenario.model import GroupsSection, HeaderSection, Scenario

FROM_PYTHON = "<scenario>"


@dataclass(frozen=True)
class LoadedScenario:
    file: str
    scenario: Scenario
    scope: Scope
    source: tuple[str, ...]  # the lines that steps' line numbers refer to
    data: Any

    @property
    def is_a_file(self) -> bool:
        return self.file != FROM_PYTHON

    @property
    def folder(self) -> Path:
        return Path(self.file).parent

    def error(self, cause: str, *keys: str | int) -> InputError:
        return _input_error(self.file, base.error_at(self.data, cause, *keys))


def _input_error(file: str, error: DocumentError) -> InputError:
    return InputError(f"{file}:{error.line}: {error}" if error.line else f"{file}: {error}")


def load(
    source: str | Mapping[Any, Any],
    world: int | None = None,
    nodes: int | None = None,
    cluster: ClusterKeys | None = None,
) -> LoadedScenario:
    """`world` and `nodes` override the scenario's own values. `cluster` overrides key by key."""
    file = source if isinstance(source, str) else FROM_PYTHON
    try:
        text = document.read_text(source) if isinstance(source, str) else ""
        data = document.parse(text) if isinstance(source, str) else document.from_python(source)
        if data is None:
            raise DocumentError(1, "the file is empty; a scenario needs `world` and a program")
        if not isinstance(data, dict):
            line = getattr(data, "line", 1)
            raise DocumentError(line, "expected a scenario, with keys such as `world` and `steps`")
        header = base.check(HeaderSection, data, Scope())
        keys = _with_nodes(_own_cluster(data, Path(file).parent), header)
        keys = clusters.merged(keys, cluster or {})
        scope = _scope(data, header, keys, world, nodes)
        scenario = base.check(Scenario, data, scope)
        if not (world or scenario.world or scenario.mesh or "gpus_per_node" in keys):
            raise BadValue("say how many ranks there are, with `world`, `mesh` or `cluster`")
    except OSError as error:
        raise InputError(f"{file}: {(error.strerror or 'cannot be read').lower()}") from None
    except BadValue as error:
        raise _input_error(file, base.error_at(data, str(error), *error.keys)) from None
    except DocumentError as error:
        raise _input_error(file, error) from None
    return LoadedScenario(file, scenario, scope, tuple(scope.listing or text.split("\n")), data)


def _own_cluster(data: Any, folder: Path) -> ClusterKeys:
    written = next((data[key] for key in data if base.fold_case(key) == "cluster"), None)
    try:
        return clusters.expanded(written, folder)
    except BadValue as error:
        raise BadValue(str(error), "cluster", "machine") from None


def _with_nodes(keys: ClusterKeys, header: HeaderSection) -> ClusterKeys:
    if header.nodes is None or not keys:
        return keys
    if keys.get("nodes") and (own := clusters.shape(keys, 1)[0]) != header.nodes.most:
        raise BadValue(f"the job starts on {header.nodes.most}, and `cluster` has {own}", "nodes")
    return keys | {"nodes": header.nodes.most}


def _scope(
    data: Any, header: HeaderSection, keys: ClusterKeys, world: int | None, nodes: int | None
) -> Scope:
    wanted = world or header.world or math.prod(filter(None, (header.mesh or {}).values()))
    count, gpus = clusters.shape(keys, wanted)
    if header.nodes is not None and not keys.get("nodes"):
        count = header.nodes.most
    capacity, scope = count * gpus, Scope(nodes=nodes or count)
    if capacity > limits.WORLD:
        raise BadValue(f"{capacity:,} ranks is past the limit of {limits.WORLD:,}", "cluster")
    if capacity and (header.world or 0) > capacity:
        raise BadValue(f"{header.world} ranks do not fit on the cluster's {capacity} GPUs", "world")
    size = world or header.world
    if header.mesh:
        scope.mesh = _mesh(header.mesh, size, capacity)
        size = scope.mesh.world
    if size := size or capacity:
        scope.world = size
        if size % scope.nodes:
            key = "nodes" if header.nodes else "cluster"
            raise BadValue(f"{size} ranks do not divide among {scope.nodes} nodes", key)
    scope.cluster = clusters.build(keys, scope.world, scope.nodes) if keys else None
    scope.has_steps = "steps" in map(base.fold_case, data)
    scope.groups.update(base.check(GroupsSection, data, scope).groups or {})
    return scope


def _mesh(sizes: Mapping[str, int | None], world: int | None, capacity: int) -> Mesh:
    known, total = math.prod(filter(None, sizes.values())), world or capacity
    shape = " x ".join(str(size) for size in sizes.values() if size)
    if " x " in shape:
        shape += f" = {known:,}"
    if known > limits.WORLD:
        raise BadValue(f"{shape} ranks is past the limit of {limits.WORLD:,}", "mesh")
    if inferred := next((name for name, size in sizes.items() if size is None), None):
        if not total:
            raise BadValue("to infer this size, give `world` or `cluster`", "mesh", inferred)
        if total % known:
            cause = f"cannot be inferred: {total:,} ranks do not divide by {shape}"
            raise BadValue(cause, "mesh", inferred)
    elif world and world != known:
        raise BadValue(f"it holds {shape} ranks, and the world has {world:,}", "mesh")
    elif not world and 0 < capacity < known:
        raise BadValue(f"{shape} ranks do not fit on the cluster's {capacity:,} GPUs", "mesh")
    return Mesh({name: size or total // known for name, size in sizes.items()})


def read_fault(written: object, scope: Scope, origin: str) -> list[Fault]:
    """Parses one fault or a list of faults, from YAML text or Python data."""
    try:
        is_text = isinstance(written, str)
        data = document.parse(str(written)) if is_text else document.from_python(written)
        entries = data if isinstance(data, list) else [data]
        return [base.check(FaultEntry, entry, scope).fault for entry in entries]
    except DocumentError as error:
        raise InputError(f"{origin} {base.shown(written)}: {error}") from None


def numbered(faults: Iterable[Fault]) -> tuple[Fault, ...]:
    return tuple(dataclasses.replace(fault, index=index) for index, fault in enumerate(faults))
