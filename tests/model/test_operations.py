import pytest

from emulator.model.operations import (
    COUNTED_NAMES,
    KIND_SYNONYMS,
    OPERATIONS,
    OpKind,
    counted_as,
)
from emulator.network.cluster import default_cluster
from emulator.network.costs import cost_of
from emulator.network.hardware import SOCKET_TIMING
from emulator.network.paths import placement_of
from emulator.scenario.loading import load
from emulator.scenario.steps import Step


def test_every_kind_has_a_row():
    assert set(OPERATIONS) == set(OpKind)


def test_no_name_belongs_to_two_rows():
    functions = [name for row in OPERATIONS.values() for name in row.functions]
    operators = [operator.name for row in OPERATIONS.values() for operator in row.operators]
    assert len(set(functions)) == len(functions)
    assert len(set(operators)) == len(operators)


@pytest.mark.parametrize("row", OPERATIONS.values(), ids=lambda row: row.kind.value)
def test_every_function_is_a_step_a_trigger_and_a_count(row):
    assert counted_as(row.kind)[0] in COUNTED_NAMES
    for function in row.functions:
        assert function in Step.model_fields
        loaded = load(
            {
                "world": 2,
                "steps": ["barrier"],
                "faults": [{"crash": {"rank": 0, "before": function}}],
                "expect": {"counts": {function: 1}},
            }
        )
        assert loaded.scenario.faults[0].fault.trigger.operation == row.kind.value
        assert list(loaded.scenario.expect.counts) == [row.kind.value]


def test_a_step_takes_the_options_that_its_row_implies():
    for row in OPERATIONS.values():
        for function in row.functions:
            options = Step.model_fields[function].annotation.keys()
            role = row.root or row.peer
            assert ("op" in options) == row.reduces
            assert {"src", "dst"}.intersection(options) == ({role.value} if role else set())


def test_a_variant_counts_as_its_kind_and_a_message_is_no_collective():
    assert counted_as(OpKind.SPARSE_ALL_REDUCE) == ("all_reduce", "collective", "any")
    assert counted_as(OpKind.RECV) == ("recv", "any")
    assert KIND_SYNONYMS["irecv"] == "recv"


@pytest.mark.parametrize(
    ("kind", "size"),
    [
        (OpKind.ALL_REDUCE, 100),
        (OpKind.ALL_GATHER, 400),
        (OpKind.SCATTER, 400),
        (OpKind.REDUCE_SCATTER, 100),
        (OpKind.ALL_TO_ALL, 100),
        (OpKind.SEND, 100),
    ],
)
def test_a_load_is_the_whole_of_the_larger_buffer(kind, size):
    assert OPERATIONS[kind].load(100, ranks=4).size == size


@pytest.mark.parametrize("row", OPERATIONS.values(), ids=lambda row: row.kind.value)
def test_both_cost_models_charge_more_for_more_data(row):
    cluster = default_cluster(16, 2)
    spread = placement_of(cluster, range(16))
    for timing in (cluster.timing, SOCKET_TIMING):
        small, large = (cost_of(timing, spread, row.load(size, 16)) for size in (4, 1 << 24))
        assert 0 < small.time < large.time
