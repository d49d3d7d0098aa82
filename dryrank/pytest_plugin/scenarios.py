"""Scenario files as tests."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

import pytest

from dryrank.pytest_plugin.name_clash import fail_on_name_clash


class ScenarioFile(pytest.File):
    def collect(self) -> Iterator[pytest.Item]:
        yield ScenarioItem.from_parent(self, name=self.path.stem)


class ScenarioItem(pytest.Item):
    """The file is read when the test runs, so that a broken file does not stop collection."""

    def runtest(self) -> None:
        fail_on_name_clash()
        # These imports are late so that collection does not wait for torch.
        from dryrank.inputs import trials
        from dryrank.pytest_plugin import reporting, seeds
        from dryrank.pytest_plugin.runner import SessionRunner
        from dryrank.pytest_plugin.verdicts import PytestVerdict, judge
        from dryrank.report import text
        from emulator.errors import InputError
        from emulator.kernel.choices import Choices
        from hwmode.settings import Hardware

        def run_test(trial: trials.Trial, choices: Choices | None) -> PytestVerdict:
            return judge(trial, runner.run(trial, Hardware(), choices))

        runner = SessionRunner.of(self.config)
        try:
            settings = trials.RunSettings(**runner.overrides(has_backend=True))
            trial = trials.trial_of_scenario(text.relative_path(str(self.path)), settings)
            runner.skip_unless_available(trial.job.backend)
            chosen = seeds.seeds_for(self.config, trial.job.seed)
            verdict = seeds.try_seeds(self, trial, chosen, run_test)
        except InputError as error:
            raise pytest.fail.Exception(text.printable(str(error)), pytrace=False) from None
        reporting.report_verdict(self, verdict)

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.path, 0, f"scenario {self.name}"
