"""How much of the ranks' own output a command passes on."""

from __future__ import annotations

from dryrank.cli.terminal import print_err
from dryrank.files.streams import echo_to_current_streams
from dryrank.inputs.trials import Trial
from dryrank.result import Result
from emulator.runtime.output import Echo, LiveOutput

_MAX_RANKS_ECHOED_IN_FULL = 8  # as on one node under torchrun


def echo_for(trial: Trial) -> Echo | None:
    if trial.job.world <= _MAX_RANKS_ECHOED_IN_FULL:
        return LiveOutput(echo_to_current_streams(), hides_repeats=False)
    # Steps print nothing but their backend's logs, which the diagnosis sums up.
    has_steps = trial.loaded is not None and trial.loaded.scenario.steps is not None
    return None if has_steps else LiveOutput(echo_to_current_streams())


def print_diagnosis(text: str, result: Result, echo: Echo | None) -> None:
    """Prints the text below the ranks' output, after a note if some of that was left out."""
    ranks_printed = any(rank.stdout or rank.stderr for rank in result.ranks)
    if echo is None and ranks_printed:
        print_err("note: what the ranks logged is left out; --json FILE has it")
    elif isinstance(echo, LiveOutput) and echo.is_abridged:
        print_err("\nnote: what ranks repeated on stderr is left out; --json FILE has it")
    if isinstance(echo, LiveOutput) and echo.logged_lines > 1:
        print_err("note: the rest of the backend's log is left out; --json FILE has it")
    print_err(f"\n{text}" if ranks_printed else text)
