"""The format of replay files. They are JSON, and reading one executes nothing."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
from typing import Annotated, Any, Literal

import xxhash
from pydantic import ConfigDict, Field

from dryrank.files.writing import write_output
from emulator.errors import InputError
from emulator.kernel.choices import Topic
from emulator.model.trace.waits import PARENT
from emulator.scenario import base, document, limits
from emulator.scenario.document import DocumentError

FORMAT = 1
FIXED_START = "2026-01-01T00:00:00Z"

NonNegative = Annotated[int, Field(ge=0)]
TURN_NUMBERING = 2  # raise it when a change gives ranks other turns
Text = Annotated[str, Field(pattern=r"^[^\x00]*$")]


class _Section(base.ScenarioModel):
    model_config = ConfigDict(allow_inf_nan=False)


class SavedFunction(_Section):
    """A nested function or a lambda has no path, and cannot be loaded."""

    name: Text
    path: Text | None = None  # the folder from which its module is imported


class SavedProgram(_Section):
    script: Text | None = None
    module: Text | None = None
    scenario: Text | dict[str, Any] | None = None
    function: SavedFunction | None = None
    test: Text | None = None  # pytest's node id
    args: list[Any] = Field(default_factory=list)


class SavedOptions(_Section):
    world: Annotated[int, Field(ge=1, le=limits.WORLD)]
    nodes: int | None = None
    min_nodes: int | None = None
    cluster: dict[str, Any] | None = None
    gpus: int | None = None
    gpu_memory: Annotated[int, Field(ge=1, le=1 << 50)] | None = None
    seed: int | None = None
    backend: str | None = None
    isolation: str | None = None
    timeout: float | None = None
    teardown: bool | None = None
    max_restarts: int | None = None
    data: bool | None = None
    max_steps: int | None = None
    spawns: bool | None = None
    wall_limit: float | None = None
    outside_wait: float | None = None
    hash_seeds: int | None = None
    master_addr: Text | None = None
    master_port: Annotated[int, Field(ge=1, lt=1 << 16)] | None = None
    role: Text | None = None
    run_id: Text | None = None
    faults: list[str] = Field(default_factory=list)  # given by the user, beyond the scenario's
    ignore: list[str] = Field(default_factory=list)
    varies: list[str] = Field(default_factory=list)
    expect: Any = None
    check: SavedFunction | None = None
    compare: SavedFunction | None = None
    lag: Annotated[float, Field(ge=0, le=limits.SECONDS)]

    def values_for(self, record: type) -> dict[str, Any]:
        """Returns the options that are set, and that this dataclass has a field for."""
        names = {field.name for field in dataclasses.fields(record)}
        return {name: value for name, value in self if name in names and value is not None}


class SavedDeparture(_Section):
    means: str = ""  # the departure in words, for people who read the file
    topic: Topic
    rank: Annotated[int, Field(ge=PARENT)]
    nth: NonNegative
    pick: NonNegative


class SavedRun(_Section):
    departures: list[SavedDeparture]
    hash_seeds: list[Annotated[int, Field(ge=0, lt=1 << 32)]] = Field(default_factory=list)
    digest: str
    events: Annotated[str, Field(pattern=r"^(-?\d{1,9}:\d{1,9}:[0-9a-f]{2}( |$))*$")]


class SavedReplay(_Section):
    dryrank: Literal["replay"]
    format: int
    finding: str
    program: SavedProgram
    folder: Text  # the working folder
    start_time: Text | None = None  # None in older files, whose clocks started at FIXED_START
    turn_numbering: int = 1
    options: SavedOptions
    faults: list[str]  # those that were drawn
    runs: Annotated[list[SavedRun], Field(min_length=1, max_length=2)]  # two for a race
    operations: list[str]  # each event is "rank:index into these:checksum"
    checksum: str | None = None


def _checksum(data: dict[str, Any]) -> str:
    """Covers the content and not the text, so that a formatter may reformat the file."""
    content = {key: value for key, value in data.items() if key != "checksum"}
    normalised = json.loads(json.dumps(content), parse_float=_int_if_whole)
    return xxhash.xxh3_64_hexdigest(json.dumps(normalised, sort_keys=True).encode())


def _int_if_whole(text: str) -> float:
    return int(number) if (number := float(text)).is_integer() else number


def write(path: str | os.PathLike[str], content: SavedReplay) -> None:
    data = content.model_dump(mode="json", exclude_defaults=True)
    text = json.dumps(data | {"checksum": _checksum(data)}, indent=2, ensure_ascii=False)
    encoded = f"{text}\n".encode(errors="backslashreplace")
    if len(encoded) > limits.FILE_BYTES:
        limit = f"limit of {limits.FILE_BYTES >> 20} MiB"
        raise InputError(f"{path}: the run needs more than a replay file's {limit}")
    write_output(os.fspath(path), encoded)


def read(path: str) -> SavedReplay:
    try:
        return _load(document.read_text(path))
    except OSError as error:
        raise InputError(f"{path}: {(error.strerror or 'cannot be read').lower()}") from None
    except DocumentError as error:
        where = f"{path}:{error.line}" if error.line else path
        raise InputError(f"{where}: {error}") from None


def _load(text: str) -> SavedReplay:
    data = _parse(text)
    if not isinstance(data, dict) or data.get("dryrank") != "replay":
        raise DocumentError(
            0, "this is not a replay file; `dryrank explore --save FILE` writes one"
        )
    if type(version := data.get("format")) is int and version > FORMAT:
        raise DocumentError(
            0, f"it has format {version}, which is newer than this dryrank's {FORMAT}; upgrade"
        )
    try:
        content = _validate(document.from_python(data))
    except DocumentError:
        with contextlib.suppress(DocumentError):
            data = document.parse(text)  # slower than json, but it records line numbers
        try:
            _validate(data)
        except DocumentError as located:
            error = located
        raise DocumentError(error.line, f"{error} (has the file been edited?)") from None
    if "checksum" not in data or content.checksum not in (None, _checksum(data)):
        raise DocumentError(
            0,
            "it has been edited since dryrank wrote it, as its checksum does not fit. "
            'To replay it as it is, set "checksum" to null',
        )
    return content


def _validate(data: Any) -> SavedReplay:
    content = base.check(SavedReplay, data, base.Scope())
    if content.format != FORMAT:
        raise base.error_at(data, f"there is no format {content.format}", "format")
    if len(content.program.model_dump(exclude_none=True, exclude={"args"})) != 1:
        raise base.error_at(
            data, "expected one script, module, scenario, function or test", "program"
        )
    for index, run in enumerate(content.runs):
        if any(int(event.split(":")[1]) >= len(content.operations) for event in run.events.split()):
            raise base.error_at(data, "one is not among the operations", "runs", index, "events")
    return content


def _parse(text: str) -> Any:
    if not text.strip():
        raise DocumentError(0, "the file is empty")
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        if not text.lstrip().startswith("{") and '"dryrank"' not in text:
            return None
        is_cut_off = text.count("{") > text.count("}") or error.pos >= len(text.rstrip())
        cause = "the file is cut off" if is_cut_off else f"not valid JSON: {error.msg.lower()}"
        raise DocumentError(error.lineno, cause) from None
    except (ValueError, RecursionError):
        raise DocumentError(0, "it has a number or a nesting that is past all limits") from None
