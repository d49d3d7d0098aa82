"""How much of the ranks' own output a command passes on."""

from __future__ import annotations

from dryrank.cli.terminal import echo_here, say
from dryrank.inputs.trials import Trial
from dryrank.result import Result
from emulator.runtime.output import Echo, LiveOutput

_MOST_RANKS_HEARD = 8  # in full, as on one node under torchrun


def echo_for(trial: Trial) -> Echo | None:
    """Steps print nothing but their backend's logs, which the diagnosis sums up."""
    if trial.job.world <= _MOST_RANKS_HEARD:
        return echo_here()
    has_steps = trial.loaded is not None and trial.loaded.scenario.steps is not None
    return None if has_steps else LiveOutput(echo_here())


def say_after_the_ranks(text: str, result: Result, echo: Echo | None) -> None:
    printed = any(rank.stdout or rank.stderr for rank in result.ranks)
    if echo.is_abridged if isinstance(echo, LiveOutput) else printed and echo is None:
        what = "what the ranks logged" if echo is None else "what ranks repeated on stderr"
        say("\n" * bool(echo) + f"note: {what} is left out; --json FILE has it")
    say("\n" * printed + text)
