"""Which files an output may replace. Every command and the API ask here before they write."""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from dryrank.files.kinds import YAML_SUFFIXES, Kind, is_sealed, kind_of
from dryrank.files.writing import own_stream
from emulator.errors import InputError
from emulator.model.job import Script

if TYPE_CHECKING:
    from dryrank.inputs.trials import Trial

JSON, HTML, XML, YAML = (".json",), (".html", ".htm"), (".xml",), YAML_SUFFIXES


class Output(NamedTuple):
    option: str  # as in "--json"
    path: str | os.PathLike[str] | None  # None if the option was not given
    kind: Kind = Kind.REPORT
    suffixes: tuple[str, ...] = JSON  # of its format


def check_outputs(outputs: Iterable[Output], inputs: Iterable[str | Path] = ()) -> None:
    """Raises unless each can be written with no loss. Call it before the work begins."""
    wanted = [(it, os.fspath(it.path)) for it in outputs if it.path is not None]
    taken = {_identity(file): "the input" for file in inputs if wanted and os.path.isfile(file)}
    for output, file in wanted:
        try:
            _check_the_place(file, output.option)
            if os.path.exists(file) and not os.path.isfile(file):
                continue  # a device or a pipe holds nothing
            loss = taken.get(_identity(file)) or _loss(Path(file), output)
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


def free_name_beside(file: str) -> str:
    """For an output whose own place was taken while the work went on."""
    stem, suffix = os.path.splitext(file)
    names = (f"{stem}.dryrank-{number}{suffix}" for number in itertools.count(1))
    return next(name for name in names if not os.path.lexists(name))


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


def _loss(path: Path, output: Output) -> str | None:
    """What would be lost with this file."""
    if not path.exists() or own_stream(path.stat()):  # a stream is added to
        return None
    kind = kind_of(path)
    if kind in (Kind.EMPTY, Kind.REPORT):
        return None
    if kind is Kind.TEXT and path.resolve().suffix.lower() in output.suffixes:
        return None  # it is named like this output, and is cut off or junk
    if kind is not output.kind:
        return str(kind.value)
    if kind is Kind.REPLAY or is_sealed(path):
        return None
    return f"{kind.value} that was written or edited by hand"
