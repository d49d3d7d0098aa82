"""Scenario files as tests."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

import pytest

from dryrank.pytest_plugin.name_clash import fail_at_a_name_clash


class ScenarioFile(pytest.File):
    def collect(self) -> Iterator[pytest.Item]:
        yield ScenarioItem.from_parent(self, name=self.path.stem)


class ScenarioItem(pytest.Item):
    """It is only read when its turn comes, so that a broken one does not stop the others."""

    def runtest(self) -> None:
        fail_at_a_name_clash()
        # Late, since collecting should not wait for torch.
        from dryrank.inputs import trials
        from dryrank.pytest_plugin import reporting, seeds
        from dryrank.pytest_plugin.runner import Runner
        from dryrank.pytest_plugin.verdicts import Verdict, judge
        from dryrank.report import text
        from emulator.errors import InputError
        from emulator.kernel.choices import Choices
        from hwmode.settings import Hardware

        def attempt(trial: trials.Trial, choices: Choices | None) -> Verdict:
            return judge(trial, runner.run(trial, Hardware(), choices))

        runner = Runner.of(self.config)
        try:
            settings = trials.Settings(**runner.overrides(takes_a_backend=True))
            trial = trials.of_scenario(text.shorten(str(self.path)), settings)
            runner.require(trial.job.backend)
            verdict = seeds.try_seeds(
                self, trial, seeds.seeds_for(self.config, trial.job.seed), attempt
            )
        except InputError as error:
            raise pytest.fail.Exception(text.printable(str(error)), pytrace=False) from None
        reporting.conclude(self, verdict)

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.path, 0, f"scenario {self.name}"
