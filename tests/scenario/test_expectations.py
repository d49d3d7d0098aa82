import pytest

from tests.running import scenario

RUN = """
world: 3
steps:
  - compute: 2s
  - all_reduce: {shape: [2], as: small}
  - reduce_scatter: {bytes: 1MiB, as: large}
  - raise: {message: no space, ranks: 2}
expect: %s
"""


@pytest.mark.parametrize(
    ("holds", "fails", "says"),
    [
        ("crash", "{outcome: hang}", "expect.outcome: the outcome is crash, not hang"),
        ("{culprits: 2}", "{culprits: [0, 1]}", "the culprits are [2], not [0-1]"),
        ("{findings: exception}", "{findings: died}", "no finding died among [exception]"),
        ("{outcome: crash, time: {min: 2s}}", "{time: {min: 2s}}", "the outcome is crash, not ok"),
        ("{culprits: 2, time: {max: 3s}}", "{culprits: 2, time: {max: 1s}}", "2 s, more than 1 s"),
    ],
)
def test_an_expectation_of_the_run_can_hold_and_can_fail(holds, fails, says):
    assert scenario(RUN % holds).unmet == []
    (unmet,) = scenario(RUN % fails).unmet
    assert says in unmet


@pytest.mark.parametrize(
    ("ranks", "holds", "fails", "says"),
    [
        (
            "0-1",
            "status: [finished, stuck]",
            "status: failed",
            "ranks 0-1 have the status finished",
        ),
        (2, "error: 'Error: no s'", "error: Timeout", "the error 'RuntimeError: no space', where"),
        (0, "stdout: ^$", "error: .*", "rank 0 has no error"),
        (0, "values: {small: 6}", "values: {small: [6, 7]}", "value.small[1] = 6.0, not 7"),
        (0, "values: {small: 6.000001}", "values: {small: 6.001}", "not 6.001"),
        (0, "values: {}", "values: {small: [6]}", "= [6.0, 6.0], not [6]"),
        (1, "values: {large: 36}", "values: {large: 6}", "= 36.0, not 6"),
        (1, "values: {SMALL: 6}", "values: {tiny: 6}", "no value.tiny; there are small, large"),
        (2, "status: failed", "values: {small: 6}", "rank 2 did not finish"),
        (
            "all",
            "counts: {reduce_scatter: 1}",
            "counts: {any: {min: 3}}",
            "2 any calls, not at least 3",
        ),
        (0, "time: {min: 2s}", "time: {min: 1min}", "ended after 2 s, less than 60 s"),
    ],
)
def test_an_expectation_of_a_rank_can_hold_and_can_fail(ranks, holds, fails, says):
    good, bad = (
        scenario(RUN % f"{{outcome: crash, ranks: {{{ranks}: {{{it}}}}}}}") for it in (holds, fails)
    )
    assert (good.passed, bad.passed) == (True, False)
    assert says in bad.unmet[0]
    assert f"failed: {bad.unmet[0]}" in str(bad)
