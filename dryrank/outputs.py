"""Which files an output may replace. Every command and the API ask here before they write."""

from __future__ import annotations

import enum
import json
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import xxhash

from emulator.errors import InputError
from emulator.job import Script

if TYPE_CHECKING:
    from dryrank.trials import Trial

_BYTES_READ = 1 << 20  # no scenario is larger
_SCRIPT_SUFFIXES = (".py", ".pyw", ".ipynb", ".sh", ".bash", ".sbatch", ".slurm")
_SCRIPT = re.compile(r"\A#!|^(import [\w.]+(,| as |;|\s*$)|from [\w.]+ import |def \w+\()", re.M)
_OF_A_SCENARIO = "world|mesh|cluster|steps|script|entry|expect|faults"
_OF_A_CLUSTER = (
    "machine|gpu|nodes|nic|fabric|fit|rails|spines|oversubscription|"
    "(gpus|nics)[-_]per[-_]node|nodes[-_]per[-_]leaf"
)
# How a result, a page, JUnit XML and a Perfetto trace begin.
_REPORT = re.compile(r'<|\{\s*"(format"\s*:\s*\d|displayTimeUnit")')
_SEAL = "# dryrank wrote this file, and replaces it only while it is unedited: {}\n"


class Kind(enum.Enum):
    """What a file holds. The value names it in an error."""

    REPORT = "a report"  # can be made again, so any output may replace it
    REPLAY = "a replay file"
    SCENARIO = "a scenario"
    CLUSTER = "a cluster file"
    SETTINGS = "a YAML file"
    SCRIPT = "a script"
    DUMP = "a Flight Recorder dump"
    BINARY = "a binary file"


class Output(NamedTuple):
    option: str  # as in "--json"
    path: str | os.PathLike[str] | None  # None if the option was not given
    kind: Kind = Kind.REPORT


def check_outputs(outputs: Iterable[Output], inputs: Iterable[str | Path] = ()) -> None:
    """Raises unless each can be written with no loss. Call it before the work begins."""
    wanted = [(it, os.fspath(it.path)) for it in outputs if it.path is not None]
    taken = {_identity(file): "the input" for file in inputs if wanted and os.path.isfile(file)}
    for output, file in wanted:
        try:
            _check_the_place(file, output.option)
            if os.path.exists(file) and not os.path.isfile(file):
                continue  # a device or a pipe holds nothing
            loss = taken.get(_identity(file)) or _loss(Path(file), output.kind)
        except OSError as error:
            raise InputError(f"{file}: {error.strerror}") from None
        if loss is not None:
            raise InputError(f"{file}: {output.option} would overwrite {loss}")
        taken[_identity(file)] = f"the file of {output.option}"


def files_read_by(trial: Trial) -> list[str]:
    """Its scenario and program, and whatever their arguments may name."""
    program = trial.job.program
    files = [trial.loaded.file] if trial.loaded and trial.loaded.is_a_file else []
    files.append(program.path if isinstance(program, Script) else getattr(program.call, "file", ""))
    for argument in program.args:
        if isinstance(argument, str | Path):
            files += str(argument), str(argument).partition("=")[2]
    return [os.path.abspath(it) for it in files if isinstance(it, str) and os.path.isfile(it)]


def sealed(text: str) -> bytes:
    """YAML with a last line by which an unedited output is told from the user's own work."""
    data = text.encode()
    return data + _SEAL.format(xxhash.xxh32_hexdigest(data)).encode()


def _is_sealed(text: str) -> bool:
    body = "".join(text.splitlines(keepends=True)[:-1])
    return sealed(body) == text.encode()


def _identity(file: str | Path) -> object:
    """The same for every link to a file, and every spelling of its path."""
    try:
        status = os.stat(file)
    except FileNotFoundError:
        return os.path.realpath(file)
    return status.st_dev, status.st_ino


def _check_the_place(file: str, option: str) -> None:
    path = Path(file)
    if path.is_dir() or file.endswith(os.sep):
        raise InputError(f"{file}: is a folder; {option} takes a file's name")
    if path.exists() and not os.access(path, os.W_OK):
        raise InputError(f"{file}: permission denied")
    if path.exists() and not path.is_file():
        return
    folder = Path(os.path.realpath(path)).parent if path.is_symlink() else path.parent
    if not folder.is_dir():
        raise InputError(f"{file}: there is no folder {folder}")
    if not os.access(folder, os.W_OK):
        raise InputError(f"{file}: permission denied")


def _loss(path: Path, replacement: Kind) -> str | None:
    """What would be lost with this file."""
    kind = kind_of(path) if path.exists() else None
    if kind is None or kind is Kind.REPORT:
        return None
    if kind is not replacement:
        return str(kind.value)
    if kind is Kind.REPLAY or _is_sealed(_beginning(path)):
        return None
    return f"{kind.value} that was written or edited by hand"


def _beginning(path: Path) -> str:
    with path.open("rb") as file:
        data = file.read(_BYTES_READ)
    return data.decode(json.detect_encoding(data), errors="replace")


def kind_of(path: Path) -> Kind | None:
    """By its looks alone, so that one with a mistake in it still counts."""
    text = _beginning(path).strip()
    suffixes = {path.suffix.lower(), path.resolve().suffix.lower()}
    if _REPORT.match(text):
        return Kind.REPORT
    if not text:
        return Kind.SCRIPT if suffixes.intersection(_SCRIPT_SUFFIXES) else None
    if "\0" in text or text.startswith("\ufffd"):  # as a pickle does
        return Kind.BINARY
    if text.startswith("{") and re.search(r'"dryrank"\s*:\s*"replay"', text):
        return Kind.REPLAY
    if suffixes.intersection(_SCRIPT_SUFFIXES) or _SCRIPT.search(text):
        return Kind.SCRIPT
    for kind, keys in (
        (Kind.DUMP, "pg_config|pg_status|profiling_name"),
        (Kind.SCENARIO, _OF_A_SCENARIO),
        (Kind.CLUSTER, _OF_A_CLUSTER),
    ):
        if re.search(rf"""(?im)(^|[{{,])\s*["']?({keys})["']?\s*:""", text):
            return kind
    return Kind.SETTINGS if suffixes & {".yaml", ".yml"} and ":" in text else None
