import math
import pickle

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import dryrank
from emulator.scenario.loading import load
from emulator.scenario.mesh import Mesh
from tests.running import scenario, verdict

MESH = {"pipeline": 3, "data": 2, "tensor": 2}


def selected(written):
    return (
        load({"mesh": MESH, "steps": [{"barrier": None, "ranks": written}]}).scenario.steps[0].ranks
    )


@given(st.lists(st.integers(1, 4), min_size=1, max_size=4))
@settings(max_examples=20, derandomize=True, deadline=None)
def test_groups_are_the_lines_of_a_tensor_of_ranks(sizes):
    mesh = pickle.loads(pickle.dumps(Mesh({f"d{at}": size for at, size in enumerate(sizes)})))
    grid = torch.arange(math.prod(sizes)).view(sizes)
    for at, size in enumerate(sizes):
        for line in grid.movedim(at, -1).reshape(-1, size).tolist():
            assert list(mesh.members(f"d{at}", line[0])) == line
            assert len({id(mesh.members(f"d{at}", rank)) for rank in line}) == 1
            assert [mesh.coordinate(f"d{at}", rank) for rank in line] == list(range(size))


@pytest.mark.parametrize(
    ("written", "ranks"),
    [
        ({"pipeline": 0}, [0, 1, 2, 3]),
        ({"Pipeline": "1-2", "tensor": 1}, [5, 7, 9, 11]),
        ({"pipeline": "not last", "data": "last"}, [2, 3, 6, 7]),
        ({"pipeline": [0, "last"], "data": 0, "tensor": "all"}, [0, 1, 8, 9]),
        ("pipeline=0,2 tensor=1", [1, 3, 9, 11]),
        ("pipeline = 1-last, data=0", [4, 5, 8, 9]),
        ([{"pipeline": 1, "data": 1}, 0], [0, 6, 7]),
        ({"tensor": "not 0-1"}, []),
    ],
)
def test_coordinates_select_ranks(written, ranks):
    found = selected(written)
    assert list(found) == [rank for rank in range(12) if rank in found] == ranks


@pytest.mark.parametrize(
    ("header", "data"),
    [
        ({"mesh": {"data": 3, "tensor": 2}}, 3),
        ({"mesh": {"data": "auto", "tensor": 2}, "world": 8}, 4),
        (
            {"mesh": {"data": -1, "tensor": 2}, "cluster": {"nodes": 16384, "gpus_per_node": 8}},
            65536,
        ),
    ],
)
def test_the_world_and_the_mesh_follow_from_each_other(header, data):
    scope = load({**header, "steps": []}).scope
    assert (scope.mesh.sizes, scope.world) == ({"data": data, "tensor": 2}, 2 * data)


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"world": 8}, "mesh: it holds 3 x 2 x 2 = 12 ranks, and the world has 8"),
        ({"cluster": {"gpus_per_node": 8}}, "12 ranks do not fit on the cluster's 8 GPUs"),
        ({"mesh": [2, 2]}, "expected sizes by name"),
        ({"mesh": {"a": 0}}, "mesh.a: must be at least 1"),
        ({"mesh": {"a": 2048, "b": 1024}}, "past the limit of 1,048,576"),
        ({"mesh": {"a": -1}}, "mesh.a: to infer this size, give `world` or `cluster`"),
        ({"mesh": {"a": -1, "b": None}}, "mesh.b: only one size"),
        ({"mesh": {"a": -1, "b": 3}, "world": 8}, "8 ranks do not divide by 3"),
        ({"mesh": {"default": 2}}, "the name of the default group"),
        ({"groups": {"data": [0, 1]}}, "the name of a dimension"),
        ({"steps": [{"new_group": {"members": 0, "as": "data"}}]}, "the name of a dimension"),
        ({"steps": [{"barrier": {"group": "tenser"}}]}, "did you mean 'tensor'"),
        ({"steps": [{"barrier": {"ranks": {"dta": 0}}}]}, "ranks.dta: unknown dimension"),
        ({"steps": [{"barrier": {"ranks": {"data": 2}}}]}, "'data' goes from 0 to 1"),
        ({"steps": [{"broadcast": {"group": "data", "src": 2}}]}, "first, last or {data: 1}"),
        ({"steps": [{"broadcast": {"src": {"data": 1}}}]}, "needs `group: data`"),
        ({"faults": [{"crash": {"rank": {"data": 1}, "at": 1}}]}, "selects 6"),
        ({"expect": {"group": "data"}}, "`group` says which calls `counts` is about"),
        ({"mesh": None, "world": 2, "expect": {"culprits": {"data": 1}}}, "need a `mesh`"),
    ],
)
def test_a_mistake_about_the_mesh_is_named(keys, cause):
    with pytest.raises(dryrank.InputError) as raised:
        load({"mesh": MESH, "steps": []} | keys)
    assert cause in str(raised.value)


@pytest.mark.parametrize("backend", ["gloo", "nccl"])
def test_steps_run_on_each_ranks_own_groups(backend):
    result = scenario(
        """
        mesh: {pipeline: 3, one: 1, tensor: 2}
        groups: {odd: [1, 3]}
        steps:
          - recv: {group: pipeline, src: previous, ranks: {pipeline: not first}, as: before}
          - all_reduce: {group: tensor, as: sum}
          - send: {group: pipeline, dst: next, input: sum, ranks: {pipeline: not last}}
          - broadcast: {group: pipeline, as: first}
          - broadcast: {group: pipeline, src: last, as: last}
          - broadcast: {group: pipeline, src: {pipeline: 1}, as: middle}
          - all_reduce: {group: one, as: own}
        expect:
          ranks:
            pipeline=last: {values: {before: 7, sum: 11}}
            pipeline=1 tensor=0: {values: {before: 3, own: 3}}
            pipeline=1: {group: pipeline, counts: {any: 5, broadcast: 3}}
            tensor=1: {values: {first: 2, middle: 4, last: 6}}
        """,
        backend=backend,
    )
    assert (result.unmet, result.findings) == ([], [])
    assert result.count("all_reduce", group="tensor") == 6


def test_a_diagnosis_names_the_dimension_and_no_other_group_with_its_members():
    text = """
        mesh: {data: 2, tensor: 3}
        groups: {row: 3-5}
        steps: [all_reduce: {group: data}, all_reduce: {group: GROUP}]
        faults: [wrong_dtype: {rank: {data: 1, tensor: 1}, before: all_reduce, group: GROUP}]
    """
    on_mesh, apart = (scenario(text.replace("GROUP", name)) for name in ("tensor", "row"))
    assert verdict(on_mesh) == verdict(apart) == ("mismatch", "dtype-mismatch", [4])
    assert "on the tensor group of ranks 3-5" in on_mesh.findings[0].message
    assert "on the group of ranks 3-5" in apart.findings[0].message


def test_for_a_script_a_dimension_stands_for_its_members():
    def group(ranks):
        fault = {"crash": {"ranks": ranks, "before": "barrier", "group": "data"}}
        loaded = load({"mesh": MESH, "script": "train.py", "faults": [fault]})
        return loaded.scenario.faults[0].fault.trigger.group

    assert group(5) == (5, 7)
    with pytest.raises(dryrank.InputError, match="several groups along 'data'"):
        group("4-5")
