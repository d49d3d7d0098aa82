"""What a diagnosis costs and how it reads, however many ranks there are."""

import cProfile
import pstats

import pytest
from hypothesis import given
from hypothesis import strategies as st

import dryrank
from dryrank.result import trace_of
from emulator.diagnosis.diagnose import diagnose
from emulator.diagnosis.findings import fold
from emulator.diagnosis.ranges import in_ranges
from emulator.model.source import CallSite
from tests.running import scenario, verdict

PIPELINE = [
    {"recv": {"group": "pipeline", "src": "previous", "ranks": {"pipeline": "not first"}}},
    {"all_reduce": {"group": "tensor"}},
    {"send": {"group": "pipeline", "dst": "next", "ranks": {"pipeline": "not last"}}},
    {"all_reduce": {"group": "data"}},
]
RING = [{"recv": {"src": "previous"}}, {"send": {"dst": "next"}}]


def fault(kind, **options):
    return {"faults": [{kind: {"before": "any", "nth": 2, **options}}]}


CASES = {
    "stalled": fault("stall", rank=5),
    "died": fault("crash", rank=5) | {"backend": "gloo"},
    "slow-rank": fault("slow", rank=5, by="11min", nth=5) | {"steps": PIPELINE * 2},
    "link-down": fault("partition", ranks={"pipeline": 0}),
    "size-mismatch": fault("wrong_shape", ranks={"tensor": 1}, group="tensor", nth=1),
    "left-early": {"steps": [{"exit": {"ranks": {"pipeline": "0-1"}}}, "barrier"]},
    "deadlock": {"steps": RING, "backend": "gloo"},
    "key-never-set": {"steps": [{"store_wait": "key{rank}"}]},
}


def large(world, **keys):
    mesh, cluster = (
        {"pipeline": 4, "data": -1, "tensor": 4},
        {"nodes": world // 8, "gpus_per_node": 8},
    )
    usual = {"mesh": mesh, "cluster": cluster, "backend": "nccl", "data": False, "steps": PIPELINE}
    return dryrank.run(usual | keys)


def calls_to_diagnose(result):
    with cProfile.Profile() as profile:
        diagnose(trace_of(result))
    return pstats.Stats(profile).total_calls


def assert_fits_a_screen(text):
    assert len(text.splitlines()) <= 40, text
    assert max(map(len, text.splitlines())) <= 120, text


@pytest.mark.parametrize("code", CASES)
def test_the_work_grows_only_as_the_ranks_do_and_the_report_not_at_all(code):
    small, big = (large(world, **CASES[code]) for world in (32, 128))
    assert small.findings[0].code == big.findings[0].code == code
    assert calls_to_diagnose(big) < 4.5 * calls_to_diagnose(small)
    assert_fits_a_screen(str(big))


def test_ranks_that_wait_alike_in_many_groups_share_a_row():
    text = large(128, **fault("stall", rank=5, nth=4), steps=PIPELINE * 2).findings[0].text
    assert "wait in recv(float32[1], src=previous) on their pipeline groups" in text
    assert "on the tensor group of ranks 4-7" in text


def test_a_mismatch_in_many_groups_at_once_is_survived_in_none():
    result = large(32, **fault("wrong_shape", ranks="1,5", group="tensor", nth=1))
    assert [finding.kind for finding in result.findings] == ["mismatch"]


def test_splits_that_all_ranks_give_alike_can_still_disagree():
    sizes = "{input_split_sizes: [1, 2], output_split_sizes: [1, 2]}"
    result = scenario(f"{{world: 2, steps: [all_to_all_single: {sizes}]}}")
    assert verdict(result) == ("mismatch", "split-mismatch", [0, 1])


def test_many_findings_faults_and_unmet_expectations_fit_a_screen():
    shapes = [
        {"all_reduce": {"shape": [2, 3], "ranks": 0}},
        {"all_reduce": {"shape": [6], "ranks": "1-31"}},
    ]
    result = large(
        32,
        steps=shapes * 30,
        faults=[{"late_start": {"rank": rank, "by": 1}} for rank in range(20)],
        expect={"ranks": {str(rank): {"status": "failed"} for rank in range(20)}},
    )
    assert (len(result.findings), len(result.unmet)) == (30, 20)
    assert_fits_a_screen(str(result))
    assert "injected: and 17 more" in str(result)
    assert "more findings" in str(result)


def test_ranks_that_each_miss_an_expectation_differently_are_summed_up():
    result = scenario("{world: 12, steps: [store_add: n], expect: {values: {store_add: 0}}}")
    assert len(result.unmet) == 5
    assert result.unmet[-1].endswith("ranks 4-11 fall short too, in other ways")


def test_the_command_leaves_out_the_logs_of_many_ranks(command, tmp_path):
    file = tmp_path / "many.yaml"
    file.write_text("{world: 16, backend: nccl, data: false, steps: [barrier, barrier]}")
    status, _, err = command("run", file, "--fault", "stall: {rank: 3, before: barrier, nth: 2}")
    assert (status, err.splitlines()[0]) == (
        1,
        "note: what the ranks logged is left out; --json FILE has it",
    )
    assert len(err.splitlines()) < 20


def test_the_command_echoes_once_what_many_ranks_say_on_stderr(command, tmp_path):
    (tmp_path / "talk.py").write_text(
        "import sys\n"
        "def main(rank):\n"
        # One write, since on a busy machine the engine may read between two.
        "    sys.stderr.write(f'rank {rank} step 0\\nrank {rank} step 1\\n')\n"
        "    sys.stderr.write('odd\\n' * (rank == 7))\n"
        "    print(rank)\n"
    )
    (tmp_path / "talk.yaml").write_text("{world: 9, entry: 'talk:main'}")
    _, out, err = command("run", tmp_path / "talk.yaml")
    assert err.startswith("rank 0 step 0\nrank 0 step 1\nodd\n\nnote: what ranks repeated")
    assert out.split() == list("012345678")


@pytest.mark.parametrize(
    ("ranks", "text"),
    [
        ([], ""),
        ([0, 2, 4, 6], "0, 2, 4, 6"),
        (range(3, 131_072, 8), "3, 11, ..., 131067"),
        ([1, *(r for r in range(8, 2048) if r % 64 < 8)], "1, 64-71, 128-135, ..., 1984-1991"),
        ([n * n for n in range(2, 100)], "4, 9, 16, 25, 36, 49, 64, 81, 100, 121, 144 and 87 more"),
    ],
)
def test_ranks_fold_into_ranges_and_series(ranks, text):
    assert in_ranges(ranks) == text


@given(st.sets(st.integers(0, 14)))
def test_ranges_stand_for_exactly_their_ranks(ranks):
    runs = []
    parts = iter(filter(None, in_ranges(ranks).split(", ")))
    for part in parts:
        if part == "...":
            last, stride = int(next(parts).split("-")[0]), runs[-1][0] - runs[-2][0]
            while runs[-1][0] < last:
                runs.append([rank + stride for rank in runs[-1]])
        else:
            ends = list(map(int, part.split("-")))
            runs.append(list(range(ends[0], ends[-1] + 1)))
    assert [rank for run in runs for rank in run] == sorted(ranks)


def test_rows_that_differ_only_in_numbers_become_one_but_for_the_usual():
    sizes = [7] * 10 + [1, 2, 3, 4, 50]
    rows = fold((rank, f"has float32[{size}]", CallSite()) for rank, size in enumerate(sizes))
    assert [(row.ranks[0], row.text) for row in rows] == [
        (0, "has float32[7]"),
        (10, "has float32[N]"),
    ]


def test_the_same_mismatch_in_many_groups_blames_the_minority_of_each():
    result = large(32, **fault("wrong_shape", ranks="1,6", group="tensor", nth=1))
    assert verdict(result) == ("mismatch", "size-mismatch", [1, 6])
    assert result.findings[0].message.endswith("likewise on 1 more group")


def test_a_mismatch_at_a_later_step_of_another_group_adds_no_culprit():
    faults = [
        {"wrong_dtype": {"rank": rank, "before": "any", "nth": nth}}
        for rank, nth in [(1, 1), (6, 2)]
    ]
    steps = [{"repeat": 2, "steps": [{"all_reduce": {"group": "tensor"}}]}]
    assert large(16, steps=steps, faults=faults).culprits == [1]


def test_messages_that_disagree_in_many_groups_are_one_finding():
    steps = [
        {"send": {"group": "pipeline", "dst": "next", "ranks": {"pipeline": 0}}},
        {"recv": {"group": "pipeline", "src": "previous", "ranks": {"pipeline": 1}, "shape": [2]}},
    ]
    result = large(16, steps=steps)
    assert verdict(result) == ("mismatch", "size-mismatch", list(range(8)))
    assert len(result.findings) == 1


def test_ranks_that_a_fault_hits_alike_are_told_as_one():
    text = str(large(16, **fault("slow", ranks="3-5", by=1, nth=1, times=2)))
    assert text.startswith(
        "injected: slow on ranks 3-5 before their 1st all_reduce, at 0 ms (and 3 more times)"
    )


def test_a_replay_leaves_out_the_logs_of_many_ranks(command, tmp_path):
    file, saved = tmp_path / "many.yaml", tmp_path / "saved.json"
    stall = "stall: {rank: 3, before: barrier, nth: 2}"
    file.write_text(f"{{world: 16, backend: nccl, steps: [barrier, barrier], faults: [{stall}]}}")
    command("explore", file, "--save", saved)
    status, _, err = command("replay", saved)
    assert (status, err[:28]) == (1, "note: what the ranks logged ")
    assert_fits_a_screen(err)
