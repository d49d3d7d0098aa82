"""Replay files as regression tests: each passes once its program comes through the run."""

from __future__ import annotations

import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import pytest

from dryrank.pytest_plugin.name_clash import fail_at_a_name_clash


class ReplayFile(pytest.File):
    def collect(self) -> Iterator[pytest.Item]:
        yield ReplayItem.from_parent(self, name=self.path.name.partition(".")[0])


class ReplayItem(pytest.Item):
    """It is only read when its turn comes, so that a broken one does not stop the others."""

    def runtest(self) -> None:
        fail_at_a_name_clash()
        from dryrank.report import text as report
        from emulator.errors import InputError

        try:
            failure = self._failure(report.shorten(str(self.path)))
        except InputError as error:
            failure = str(error)
        if failure is not None:
            raise pytest.fail.Exception(report.printable(failure), pytrace=False)

    def _failure(self, file: str) -> str | None:
        # Late, since collecting should not wait for torch.
        import shlex

        from dryrank.exploration import replay
        from dryrank.pytest_plugin import reporting
        from dryrank.pytest_plugin.runner import Runner

        saved = replay.Replay(file)
        if (test := saved.content.program.test) is not None:
            return self._failure_of(test)
        with Runner.of(self.config).hosting(is_real=False), saved.in_its_folder():
            replayed = saved.emulate(saved.harness(replay.ReplayOverrides()))
            text = replay.describe(replayed)
        reporting.show_output(self, replayed.result)
        if replayed.result.passed:
            return None
        return f"{text}\n\nReproduce: dryrank replay {shlex.quote(file)}"

    def _failure_of(self, test: str) -> str | None:
        """Only a session that has collected the test can give it its fixtures."""
        root, settings = self.config.rootpath, self.config.inipath
        command = [sys.executable, "-m", "pytest", "-q", "--no-header", f"--rootdir={root}"]
        command += [f"--config-file={settings}"] if settings else []
        command += ["-p", "no:cacheprovider", f"--dryrank-replay={self.path}", f"./{test}"]
        done = subprocess.run(command, cwd=root, capture_output=True, text=True, errors="replace")
        return (
            f"{test} fails in this run:\n\n{done.stdout}{done.stderr}" if done.returncode else None
        )

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.path, 0, f"replay {self.name}"
