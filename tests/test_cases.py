import json
from pathlib import Path

import pytest

import dryrank
from tests.exploration.long_checks import is_found_and_replays
from tests.torch_versions import NCCL_IS_NCCL2

FOLDER = Path(__file__).parent / "cases"
CASES = json.loads((FOLDER / "cases.json").read_text())
# The bugs of the others show only on another schedule, or as a difference between schedules.
NEED_EXPLORING = "async_save_shared_group", "destroy_then_reinit", "recv_any_source_rounds"
ALWAYS_FOUND = [case for case in CASES if case["name"] not in NEED_EXPLORING]
# nccl2 makes its communicator with the group, and its first collective waits with no timeout.
CONNECTED_IN_TIME_BY_NCCL2 = ("first_batch_p2p_subset", None), ("slow_dataset_prep", "nccl")

pytestmark = pytest.mark.usefixtures("warm")


def name(case):
    return case["name"]


@pytest.mark.parametrize(
    ("seed", "backend"), [(0, None), pytest.param(1, None, marks=pytest.mark.slow), (0, "nccl")]
)
@pytest.mark.parametrize("case", ALWAYS_FOUND, ids=name)
def test_a_real_bug_gets_its_outcome_culprits_and_line(case, seed, backend):
    path = FOLDER / f"{case['name']}.py"
    if backend and case["needs"] == "nccl":
        pytest.skip("the program asks for NCCL itself")
    result = dryrank.run(path, case["world"], seed=seed, backend=backend)
    if NCCL_IS_NCCL2 and (case["name"], backend) in CONNECTED_IN_TIME_BY_NCCL2:
        assert (result.outcome, result.findings) == ("ok", [])
        return
    (finding,) = result.findings
    # nccl2 makes the two groups by one split, which reads no key that they could share.
    is_harmless = NCCL_IS_NCCL2 and (case["name"], backend) == ("new_group_own_only", "nccl")
    if case["outcome"] == "wrong-value" or is_harmless:
        assert (result.outcome, finding.kind) == ("ok", "warning")
    else:
        assert result.outcome == finding.kind == case["outcome"]
    assert case["culprits"] in (None, finding.culprits)
    assert {Path(place.file).name for place in finding.locations} == {path.name}
    assert {place.line for place in finding.locations} & set(case["lines"])


@pytest.mark.parametrize("seed", [0, pytest.param(1, marks=pytest.mark.slow)])
@pytest.mark.parametrize("case", CASES, ids=name)
def test_the_corrected_program_prints_what_it_does_on_real_gloo(case, seed, monkeypatch):
    monkeypatch.setenv("FIXED", "1")
    result = dryrank.run(FOLDER / f"{case['name']}.py", case["world"], seed=seed)
    assert (result.outcome, result.findings) == ("ok", [])
    assert [rank.stdout.strip() for rank in result.ranks] == case["fixed_output"]


@pytest.mark.parametrize("case", [case for case in CASES if case not in ALWAYS_FOUND], ids=name)
def test_a_bug_that_needs_another_schedule_is_found_shrunk_and_replayed(case, tmp_path):
    assert is_found_and_replays(case, seed=0, replays=1, file=tmp_path / "found.json")


def test_tags_that_nccl_ignores_swap_the_messages():
    result = dryrank.run(FOLDER / "nccl_tags_ignored.py", 2)
    assert result.ranks[1].stdout == "rank 1: keys=7.0 values=3.0\n"
