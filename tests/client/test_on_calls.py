import math

import pytest
import torch
import torch.distributed as dist

from tests.running import reduce_five_times, run, scenario, verdict

WITH_TENSORS = [
    *("all_reduce", "all_reduce_coalesced", "reduce", "reduce_scatter", "reduce_scatter_tensor"),
    *(
        "broadcast",
        "all_gather",
        "all_gather_into_tensor",
        "gather",
        "scatter",
        "all_to_all_single",
    ),
]


def one_step(step, fault):
    return scenario(f"{{world: 3, steps: [{step}: {{shape: [2, 3]}}], faults: [{fault}]}}")


def test_a_skipped_call_pairs_the_later_ones_wrongly():
    result = run(reduce_five_times, 3, faults=["skip: {rank: 1, nth: 2}"])
    assert verdict(result) == ("hang", "left-early", [1])
    assert result.values[1] == [6, 12, 46, 76, 106]


def test_a_repeated_call_leaves_its_rank_waiting_at_the_end():
    result = run(reduce_five_times, 3, faults=["repeat: {rank: 1, nth: 5}"])
    assert verdict(result) == ("hang", "left-early", [1])


def test_a_swap_of_like_calls_gives_wrong_values_and_no_error():
    result = run(reduce_five_times, 3, faults=["swap: {rank: 1, nth: 2}"])
    assert verdict(result) == ("mismatch", "corrupted-data", [1])
    assert result.values[0] == [6, 46, 56, 96, 126]


@pytest.mark.parametrize("whom", ["rank: 0", "ranks: all"])
def test_a_swap_that_pairs_nothing_wrongly_is_harmless(whom):
    def exchange(rank):
        received = torch.zeros(1)
        for work in [
            dist.isend(torch.tensor([rank + 1.0]), 1 - rank),
            dist.irecv(received, 1 - rank),
        ]:
            work.wait()
        return received.item()

    result = run(exchange, faults=[f"swap: {{{whom}, before: send}}"])
    assert (result.passed, result.findings, result.values) == (True, [], [2, 1])


@pytest.mark.parametrize(
    ("steps", "fault"),
    [
        ("{try: [store_get: {key: z, timeout: 1s}]}, all_reduce", "skip: {ranks: all, nth: 1}"),
        ("all_reduce, all_reduce: {input: all_reduce}", "swap: {ranks: all, nth: 1}"),
        ("all_reduce: {shape: 8}", "wrong_shape: {ranks: all, nth: 1, shape: 2}"),
        ("all_reduce: {value: 0.1}", "wrong_dtype: {ranks: all, nth: 1, dtype: int32}"),
        ("all_reduce", "swap: {ranks: all, nth: 1}"),
        ("control_all_sum: s", "lost_write: {ranks: all}"),
    ],
)
def test_wrong_values_are_never_ok_even_if_all_ranks_agree(steps, fault):
    result = scenario(f"{{world: 2, steps: [{steps}], faults: [{fault}]}}")
    assert verdict(result) == ("mismatch", "corrupted-data", [0, 1])


def test_values_that_never_went_anywhere_are_not_the_cause():
    result = run(
        reduce_five_times, 3, faults=["nan: {rank: 1, nth: 1}", "crash: {rank: 2, nth: 1}"]
    )
    assert verdict(result) == ("crash", "died", [2])


def test_a_skipped_send_is_blamed_on_the_sender():
    steps = "[isend: {dst: next}, recv: {src: previous}, wait, barrier]"
    result = scenario(f"{{world: 4, steps: {steps}, faults: [skip: {{rank: 0, before: send}}]}}")
    assert verdict(result) == ("hang", "deadlock", [0])


def test_a_call_can_only_be_reordered_one_way():
    result = run(reduce_five_times, faults=["skip: {rank: 1, nth: 1}", "repeat: {rank: 1, nth: 1}"])
    assert "was taken by `skip: {rank: 1, nth: 1}`" in result.faults[1].why_not


@pytest.mark.parametrize("step", WITH_TENSORS)
@pytest.mark.parametrize(
    ("fault", "codes"),
    [
        ("wrong_shape: {", {"size-mismatch", "split-mismatch"}),
        ("wrong_shape: {shape: [3], ", {"size-mismatch", "split-mismatch"}),
        ("wrong_dtype: {", {"dtype-mismatch"}),
    ],
)
def test_a_wrong_tensor_passes_the_ranks_own_checks_and_is_a_mismatch(step, fault, codes):
    outcome, code, culprits = verdict(one_step(step, f"{fault}rank: 1, nth: 1}}"))
    assert (outcome, culprits, code in codes) == ("mismatch", [1], True)


def test_the_same_change_on_every_rank_gives_the_right_result():
    result = one_step("all_gather", "wrong_dtype: {ranks: all, nth: 1}")
    assert (result.findings, result.values[0]["all_gather"][2]) == ([], [[3, 3, 3]] * 2)


@pytest.mark.parametrize(("phase", "spoilt"), [("before", [0, 1, 2]), ("after", [1])])
def test_spoilt_input_spreads_and_spoilt_output_stays(phase, spoilt):
    result = one_step("all_reduce", f"nan: {{rank: 1, {phase}: all_reduce, element: 4}}")
    assert verdict(result) == ("mismatch", "corrupted-data", [1])
    rows = [values["all_reduce"][1] for values in result.values]
    assert [rank for rank, row in enumerate(rows) if math.isnan(row[1])] == spoilt
    assert {(row[0], row[2]) for row in rows} == {(6, 6)}


@pytest.mark.parametrize("step", WITH_TENSORS)
@pytest.mark.parametrize("phase", ["before", "after"])
def test_a_flipped_bit_changes_what_some_rank_ends_with(step, phase):
    clean = one_step(step, "slow: {rank: 0, by: 1ms, nth: 1}")
    assert one_step(step, f"bit_flip: {{rank: 0, {phase}: any}}").values != clean.values


def test_the_bit_and_the_element_are_counted_as_the_program_sees_them():
    def program(rank):
        matrix = torch.zeros(2, 3, dtype=torch.int64).t()
        dist.broadcast(matrix, 0)
        return matrix.tolist()

    result = run(program, faults=["bit_flip: {rank: 1, nth: 1, element: 3, bit: 9}"])
    assert result.values == [[[0, 0]] * 3, [[0, 0], [0, 512], [0, 0]]]
