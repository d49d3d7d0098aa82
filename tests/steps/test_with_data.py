import pytest

from emulator.client.invocation import OBJECT_FUNCTIONS
from emulator.scenario.steps import Step
from emulator.steps.compiled import call_of
from emulator.steps.store_steps import CONTROL_STEPS, STORE_METHODS
from tests.running import lines, scenario, statuses, verdict

# On three ranks: the steps, and what each rank is left with under the name x.
RESULTS = [
    ("all_reduce: {op: product, dtype: int32, as: x}", [[6]] * 3),
    ("all_reduce: {value: [1, 2], op: avg, as: x}", [[1, 2]] * 3),
    ("all_reduce: {bytes: 8, dtype: float64, value: rank, as: x}", [[3]] * 3),
    ("all_reduce: {shape: [], value: 0.5, as: x}", [1.5] * 3),
    ("all_reduce_coalesced: {async_op: true, as: x}, wait", [[[6], [36]]] * 3),
    ("reduce: {dst: 1, op: min, as: x}", [None, [1], None]),
    ("reduce_scatter: {as: x}", [[6], [36], [66]]),
    ("reduce_scatter_single: {async_op: true, as: x}, wait: x", [[6], [36], [66]]),
    ("all_gather_single: {as: y}, reduce_scatter_tensor: {input: y, as: x}", [[3], [6], [9]]),
    ("broadcast: {shape: [2, 2], value: arange, as: x}", [[[0, 1], [2, 3]]] * 3),
    ("all_gather_coalesced: {count: 1, as: x}", [[[[1]], [[2]], [[3]]]] * 3),
    ("gather: {dst: 2, as: x}", [None, None, [[1], [2], [3]]]),
    ("scatter: {src: 1, as: x}", [[2], [12], [22]]),
    (
        "all_to_all_single: {input_split_sizes: [0, 1, 2], as: x}",
        [[], [11, 12, 13], [21, 21, 22, 22, 23, 23]],
    ),
    ("all_reduce: {group: pair, as: x}", [None, [5], [5]]),
    ("new_group: {members: [0, 2], as: g}, broadcast: {group: g, src: 2, as: x}", [[3], None, [3]]),
    ("isend: {dst: next, tag: 4}, recv: {src: previous, tag: 4, as: x}, wait", [[3], [1], [2]]),
    ("send: {dst: 0, ranks: 2}, recv: {ranks: 0, as: x}", [[3], None, None]),
    ("all_gather_object: {value: {a: b}, as: x}", [[{"a": "b"}] * 3] * 3),
    ("broadcast_object_list: {src: 2, as: x}", [3] * 3),
    ("gather_object: {as: x}", [[1, 2, 3], None, None]),
    ("scatter_object_list: {value: [a, b, c], as: x}", ["a", "b", "c"]),
    (
        "send_object_list: {dst: 1, ranks: 0}, recv_object_list: {src: 0, ranks: 1, as: x}",
        [None, 1, None],
    ),
    ("store_set: 'k{rank}', monitored_barrier, store_get: {key: k2, as: x}", ["2"] * 3),
    ("store_add: {key: n, amount: 2}, barrier, store_get: {key: n, as: x}", ["6"] * 3),
    ("store_append: {key: k, value: ab}, barrier, store_get: {key: k, as: x}", ["ababab"] * 3),
    ("store_compare_set: {key: leader, as: x}", ["0"] * 3),
    ("store_set: k, barrier, store_delete_key: k, store_check: {key: k, as: x}", [False] * 3),
    (
        "store_queue_push: {key: q, ranks: 2}, store_queue_pop: {key: q, ranks: 0, as: x}",
        ["2", None, None],
    ),
    ("control_gather: {key: k, dst: 1, as: x}", [None, ["0", "1", "2"], None]),
    ("control_scatter: {key: k, value: 'to {rank}', as: x}", ["to 0", "to 1", "to 2"]),
    (
        "{repeat: 3, steps: [control_broadcast: {key: 'k{round}', value: '{round}', as: x}]}",
        ["2"] * 3,
    ),
    ("all_reduce: {as: x}, write: x, exit: {ranks: 0}, write: x", [[7], [8], [8]]),
    ("{try: [raise: {ranks: 1}], except: [store_add: {key: n, as: x}]}", [None, 1, None]),
    (
        "destroy_process_group, init_process_group: {ranks: 1-2}, "
        "broadcast: {src: 2, as: x, ranks: 1-2}",
        [None, [3], [3]],
    ),
]


@pytest.mark.parametrize(("steps", "expected"), RESULTS, ids=[steps[:30] for steps, _ in RESULTS])
def test_a_step_gives_its_result(steps, expected):
    result = scenario(f"{{world: 3, groups: {{pair: [1, 2]}}, steps: [{steps}]}}")
    assert result.passed, str(result)
    assert [values.get("x") for values in result.values] == expected


@pytest.mark.parametrize("backend", ["nccl", "ucc"])
@pytest.mark.parametrize(("steps", "expected"), [row for row in RESULTS if "_object" in row[0]])
def test_objects_are_read_only_once_they_have_crossed_the_gpus(steps, expected, backend):
    result = scenario(f"{{world: 3, steps: [barrier, {steps}]}}", backend=backend)
    assert result.passed, str(result)
    assert [values.get("x") for values in result.values] == expected


def test_every_step_has_an_action():
    nesting = {"repeat", "steps", "attempt", "fallback", "batch_isend_irecv", "ranks"}
    on_groups = {"new_group", "destroy_process_group", "init_process_group"}
    on_stores = {*STORE_METHODS, *CONTROL_STEPS}
    in_tables = {*filter(call_of, Step.model_fields), *OBJECT_FUNCTIONS, *on_stores}
    others = Step.model_fields.keys() - nesting - on_groups - in_tables
    assert others == {"wait", "compute", "read", "write", "fail", "exit"}
    assert in_tables <= Step.model_fields.keys()


def test_a_diagnosis_points_to_the_step(isolation):
    result = scenario(
        """
        world: 3
        steps:
          - repeat: 2
            steps:
              - compute: 1min
              - all_reduce: {ranks: 0-1}
              - barrier
        """,
        isolation=isolation,
    )
    assert verdict(result) == ("mismatch", "kind-mismatch", [2])
    assert lines(result.findings[0], 0) == ["all_reduce: {ranks: 0-1}"]
    assert lines(result.findings[0], 2) == ["barrier: null"]


@pytest.mark.parametrize(("teardown", "status"), [(True, "killed"), (False, "finished")])
def test_teardown_decides_whether_a_failure_ends_the_others(teardown, status):
    result = scenario("{world: 2, steps: [raise: {ranks: 0}, compute: 1s]}", teardown=teardown)
    assert statuses(result) == ["failed", status]


def test_random_values_differ_between_ranks_and_repeat_between_runs():
    text = "{world: 2, steps: [all_gather: {value: random}]}"
    first, again, other = (scenario(text, seed=seed).values[0]["all_gather"] for seed in (1, 1, 2))
    assert first == again != other
    assert first[0] != first[1]
