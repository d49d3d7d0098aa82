"""The tests of this folder that Gloo can run, on real Gloo."""

from pathlib import Path

import pytest

from tests.sessions import run_pytest

# A third rank means starting the processes again.
SAMPLE = "other_tensors or (operations and variable) or gloo_can or (nested and FULL and no_sync)"


@pytest.mark.parametrize(
    ("chosen", "least"),
    [(SAMPLE, 5), pytest.param("test_", 30, marks=pytest.mark.slow)],
    ids=["sample", "all"],
)
@pytest.mark.slow
def test_they_pass_on_real_gloo(chosen, least):
    here = Path(__file__)
    ran = run_pytest(str(here.parent), f"--ignore={here}", "--dryrank-hardware=gloo", "-k", chosen)
    assert ran.status == pytest.ExitCode.OK
    assert list(ran.outcomes.values()).count("passed") >= least
