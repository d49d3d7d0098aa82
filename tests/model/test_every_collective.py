"""Runs every collective in the table of operations, so that a new row is tested by itself."""

import pytest

import dryrank
from emulator.backends.gloo.checks import has_list_all_to_all
from emulator.backends.registry import BACKENDS
from emulator.model.operations import OPERATIONS

COLLECTIVES = [row for row in OPERATIONS.values() if row.functions and not row.is_message]
MISSING = {function for backend in BACKENDS for function in backend.traits.missing_functions}
if not has_list_all_to_all():  # Gloo in torch 2.11 has only all_to_all_single
    MISSING.add("all_to_all")
ONE_FUNCTION_EACH = [
    next(name for name in row.functions if name not in MISSING)
    for row in COLLECTIVES
    if row.recorder
]


def test_all_backends_give_the_same_values():
    steps = [
        {function: {"op": "avg"} if row.reduces else {}}
        for row in COLLECTIVES
        for function in row.functions
        if function not in MISSING
    ]
    first, *others = (
        dryrank.run({"world": 4, "backend": backend.traits.name, "steps": steps})
        for backend in BACKENDS
    )
    assert first.outcome == "ok"
    assert first.values[0]["all_reduce"] == [2.5]
    for other in others:
        assert other.values == first.values


@pytest.mark.parametrize("backend", [backend.traits.name for backend in BACKENDS])
@pytest.mark.parametrize("function", ONE_FUNCTION_EACH)
def test_a_rank_that_makes_another_call_is_blamed_in_the_run_and_in_its_dumps(
    function, backend, tmp_path
):
    other = "all_to_all_single" if function == "all_gather" else "all_gather"
    steps = [{function: {"ranks": "0-2"}}, {other: {"ranks": 3}}]
    result = dryrank.run({"world": 4, "backend": backend, "data": False, "steps": steps})
    result.save_dumps(tmp_path)
    for judged in (result, dryrank.import_dumps(tmp_path)):
        assert (judged.findings[0].code, list(judged.culprits)) == ("kind-mismatch", [3])
