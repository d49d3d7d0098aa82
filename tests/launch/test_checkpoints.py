"""The ready scenarios' training, killed at one operation after another."""

from pathlib import Path

import pytest

import dryrank

FOLDER = Path(__file__).parents[2] / "scenarios" / "restarts"
STEPS = 5


def train(*faults, args=(), isolation="thread"):
    script = FOLDER / "resumable.py"
    return dryrank.run(script, 2, "gloo", 0, faults, isolation, args, max_restarts=len(faults))


def weights(result):
    return [rank.stdout.splitlines()[-1] for rank in result.ranks]


def crash(rank, phase, operation, nth):
    return {"crash": {"rank": rank, phase: operation, "nth": nth}}


@pytest.fixture(scope="module")
def undisturbed():
    return train()


@pytest.mark.parametrize("step", range(STEPS))
def test_training_that_is_killed_in_any_step_ends_with_the_same_weights(undisturbed, step):
    result = train(crash(step % 2, "before", "all_reduce", step + 1))
    assert (result.passed, result.restarts, weights(result)) == (True, 1, weights(undisturbed))
    assert result.attempts[1].ranks[0].stdout.startswith(f"rank 0 starts at step {step}\n")


@pytest.mark.slow
@pytest.mark.usefixtures("warm")
@pytest.mark.parametrize("phase", ["before", "during", "after"])
@pytest.mark.parametrize("rank", [0, 1])
def test_so_does_training_that_is_killed_at_any_operation(undisturbed, rank, phase):
    calls = [("any", nth + 1) for nth in range(undisturbed.count(rank=rank))]
    for operation, nth in [("init_process_group", 1), *calls]:
        result = train(crash(rank, phase, operation, nth), isolation="process")
        assert (result.passed, result.restarts, weights(result)) == (True, 1, weights(undisturbed))


@pytest.mark.parametrize(("nth", "is_torn"), [(3, True), (4, False)])
def test_only_a_kill_between_its_two_parts_tears_the_checkpoint(undisturbed, nth, is_torn):
    result = train(crash(1, "before", "barrier", nth), args=["--in-two-parts"])
    assert (result.outcome, weights(result) != weights(undisturbed)) == ("ok", is_torn)
