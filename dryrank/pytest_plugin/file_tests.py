"""Scenario and replay files as tests.

A file is read when its test runs, so that a broken one does not stop collection. The imports are
late so that collection does not wait for torch.
"""

from __future__ import annotations

import shlex
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import pytest

from dryrank.pytest_plugin.name_clash import fail_on_name_clash


class ScenarioFile(pytest.File):
    def collect(self) -> Iterator[pytest.Item]:
        yield ScenarioItem.from_parent(self, name=self.path.stem)


class ScenarioItem(pytest.Item):
    def runtest(self) -> None:
        fail_on_name_clash()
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


class ReplayFile(pytest.File):
    def collect(self) -> Iterator[pytest.Item]:
        yield ReplayItem.from_parent(self, name=self.path.name.partition(".")[0])


class ReplayItem(pytest.Item):
    """Passes once its program passes the saved run."""

    def runtest(self) -> None:
        fail_on_name_clash()
        from dryrank.report import text as report
        from emulator.errors import InputError

        try:
            failure = self._replay(report.relative_path(str(self.path)))
        except InputError as error:
            failure = str(error)
        if failure is not None:
            raise pytest.fail.Exception(report.printable(failure), pytrace=False)

    def _replay(self, file: str) -> str | None:
        """Returns the text of the failure, if there is one."""
        from dryrank.exploration import replay
        from dryrank.pytest_plugin import reporting
        from dryrank.pytest_plugin.runner import SessionRunner

        saved = replay.Replay(file)
        if (test := saved.content.program.test) is not None:
            return self._replay_test(test)
        with SessionRunner.of(self.config).session_context(is_real=False), saved.in_its_folder():
            replayed = saved.emulate(saved.harness())
            text = replay.describe(replayed)
        reporting.show_output(self, replayed.result)
        if replayed.result.passed:
            return None
        return f"{text}\n\nReproduce: dryrank replay {shlex.quote(file)}"

    def _replay_test(self, test: str) -> str | None:
        """Starts another pytest, since only one that has collected the test has its fixtures."""
        root, config_file = self.config.rootpath, self.config.inipath
        command = [sys.executable, "-m", "pytest", "-q", "--no-header", f"--rootdir={root}"]
        command += [f"--config-file={config_file}"] if config_file else []
        command += ["-p", "no:cacheprovider", f"--dryrank-replay={self.path}", f"./{test}"]
        done = subprocess.run(command, cwd=root, capture_output=True, text=True, errors="replace")
        if done.returncode == 0:
            return None
        return f"{test} fails in this run:\n\n{done.stdout}{done.stderr}"

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.path, 0, f"replay {self.name}"
