"""`dryrank scenarios`: the ones that come with dryrank."""

from __future__ import annotations

import textwrap
from collections.abc import Sequence
from pathlib import Path

from dryrank.cli.suite import find_scenarios
from dryrank.cli.terminal import ExitStatus, show
from dryrank.files.writing import write_for_the_user
from dryrank.inputs import options, trials
from emulator.diagnosis import wording
from emulator.errors import InputError
from emulator.model.job import Entry, Script

# A wheel has them inside the package, and a checkout beside it.
_PACKAGE = Path(__file__).parents[2]
HOME = (
    _PACKAGE / "scenarios" if (_PACKAGE / "scenarios").is_dir() else _PACKAGE.parent / "scenarios"
)


def _choose(names: Sequence[str]) -> list[Path]:
    files = [Path(file).relative_to(HOME) for file in find_scenarios(str(HOME))]
    aliases = {
        file: (file.parent.name, file.stem, file.with_suffix("").as_posix()) for file in files
    }
    known = {alias for own in aliases.values() for alias in own}
    stems = (name.lower().rstrip("/").removesuffix(".yaml") for name in names)
    wanted = {options.one_of("topic or scenario", stem, known) for stem in stems}
    return [file for file in files if not wanted or wanted.intersection(aliases[file])]


def list_or_copy(names: Sequence[str], folder: str | None) -> ExitStatus:
    chosen = {
        file: trials.of_scenario(str(HOME / file), trials.Settings()) for file in _choose(names)
    }
    if folder is not None:
        _copy(chosen, Path(folder))
        return ExitStatus.OK
    for file, trial in chosen.items():
        about = trial.loaded and trial.loaded.scenario.description
        sentence = textwrap.fill(about or "", 100, initial_indent="    ", subsequent_indent="    ")
        show(f"{file.with_suffix('')}\n{sentence}")
    return ExitStatus.OK


def _copy(chosen: dict[Path, trials.Trial], folder: Path) -> None:
    files = set(chosen)
    for program in (trial.job.program for trial in chosen.values()):
        if isinstance(program, Script):
            files.add(Path(program.path).resolve().relative_to(HOME.resolve()))
        elif isinstance(program.call, Entry):
            files.add(Path(program.call.file).resolve().relative_to(HOME.resolve()))
    contents = {folder / file: (HOME / file).read_bytes() for file in sorted(files)}
    try:
        for path, data in contents.items():
            if path.exists() and path.read_bytes() != data:
                raise InputError(f"{path}: exists and differs, so nothing was copied")
        for path, data in contents.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            write_for_the_user(path, data)
    except OSError as error:
        raise InputError(f"{error.filename}: {error.strerror}") from None
    show(f"copied {wording.count(len(chosen), 'scenario')}; run them with: dryrank run {folder}")
