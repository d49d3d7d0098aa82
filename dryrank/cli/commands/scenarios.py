"""`dryrank scenarios`: listing or copying the scenarios that come with dryrank."""

from __future__ import annotations

import argparse
import textwrap
from collections.abc import Sequence
from pathlib import Path

from dryrank.cli.suite import find_scenarios
from dryrank.cli.terminal import ExitStatus, print_out
from dryrank.files.writing import write_output
from dryrank.inputs import options, trials
from emulator.diagnosis import wording
from emulator.errors import InputError
from emulator.model.job import EntryPoint, Script

# A wheel has the scenarios inside the package, and a checkout beside it.
_PACKAGE = Path(__file__).parents[2]
HOME = (
    _PACKAGE / "scenarios" if (_PACKAGE / "scenarios").is_dir() else _PACKAGE.parent / "scenarios"
)


def _choose(names: Sequence[str]) -> list[Path]:
    files = [Path(file).relative_to(HOME) for file in find_scenarios(str(HOME))]
    aliases = {
        file: (file.parent.name, file.stem, file.with_suffix("").as_posix()) for file in files
    }
    known = {alias for of_a_file in aliases.values() for alias in of_a_file}
    stems = (name.lower().rstrip("/").removesuffix(".yaml") for name in names)
    wanted = {options.one_of("topic or scenario", stem, known) for stem in stems}
    return [file for file in files if not wanted or wanted.intersection(aliases[file])]


def execute(args: argparse.Namespace) -> ExitStatus:
    chosen = {
        file: trials.trial_of_scenario(str(HOME / file), trials.RunSettings())
        for file in _choose(args.names)
    }
    if args.copy is not None:
        _copy(chosen, Path(args.copy))
        return ExitStatus.OK
    for file, trial in chosen.items():
        description = trial.loaded and trial.loaded.scenario.description
        wrapped = textwrap.fill(
            description or "", 100, initial_indent="    ", subsequent_indent="    "
        )
        print_out(f"{file.with_suffix('')}\n{wrapped}")
    return ExitStatus.OK


def _copy(chosen: dict[Path, trials.Trial], folder: Path) -> None:
    """Copies the scenarios with the programs that they run, or nothing if a file is in the way."""
    files = set(chosen)
    for program in (trial.job.program for trial in chosen.values()):
        if isinstance(program, Script):
            files.add(Path(program.path).resolve().relative_to(HOME.resolve()))
        elif isinstance(program.call, EntryPoint):
            files.add(Path(program.call.file).resolve().relative_to(HOME.resolve()))
    contents = {folder / file: (HOME / file).read_bytes() for file in sorted(files)}
    try:
        for path, data in contents.items():
            if path.exists() and path.read_bytes() != data:
                raise InputError(f"{path}: exists and differs, so nothing was copied")
        for path, data in contents.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            write_output(path, data)
    except OSError as error:
        raise InputError(f"{error.filename}: {error.strerror}") from None
    print_out(
        f"copied {wording.count(len(chosen), 'scenario')}; run them with: dryrank run {folder}"
    )
