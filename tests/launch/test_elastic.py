import json
import os
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import dryrank
from dryrank.report.page import render_page
from dryrank.report.reading import read_result
from emulator.errors import InputError
from emulator.model.active_nodes import NodeRange
from tests.running import run, scenario, verdict

READY = Path(__file__).parents[2] / "scenarios" / "restarts"


def loss(node=1, more=""):
    return f"node_loss: {{node: {node}, at: 5s, {more}}}"


def train(rank, steps=10):
    names = "RANK", "WORLD_SIZE", "GROUP_RANK", "GROUP_WORLD_SIZE", "TORCHELASTIC_RESTART_COUNT"
    print(*(os.environ[name] for name in names))
    for _ in range(steps):
        time.sleep(2)
        dist.all_reduce(torch.ones(1))
    return dist.get_world_size()


def sizes(result):
    return [len(attempt.ranks) for attempt in result.attempts]


def starts(result):
    return [round(attempt["started"]) for attempt in result.to_dict()["attempts"]]


def variables(attempt):
    return [rank.stdout.strip() for rank in attempt.ranks]


def test_the_world_shrinks_once_the_rendezvous_has_given_up_on_a_node(isolation):
    result = run(train, 6, nodes="2:3", max_restarts=1, faults=[loss()], isolation=isolation)
    assert (result.passed, result.values, starts(result)) == (True, [4] * 4, [0, 51])
    assert variables(result.attempts[1]) == ["0 4 0 2 1", "1 4 0 2 1", "2 4 1 2 1", "3 4 1 2 1"]
    assert "shrunk: attempt 1 had 4 ranks, without node 1" in str(result)


def test_the_world_grows_when_the_node_is_back_which_uses_up_no_restart():
    faults = [loss(more="for: 1min")]
    result = run(train, nodes=(1, 2), max_restarts=1, faults=faults, args=[20])
    assert (result.passed, sizes(result), starts(result)) == (True, [2, 1, 2], [0, 51, 66])
    assert [attempt.outcome for attempt in result.attempts] == ["crash", "ok", "ok"]
    assert variables(result.attempts[2]) == ["0 2 0 2 1", "1 2 1 2 0"]


def test_a_deadlock_on_fewer_ranks_is_reported_although_the_returning_node_ends_it():
    def program(rank):
        if dist.get_world_size() == 2:
            dist.recv(torch.ones(1), 1 - rank)
        return train(rank)

    faults = [loss(more="for: 2min")]
    result = run(program, 4, nodes=(1, 2), backend="gloo", max_restarts=1, faults=faults)
    assert (result.outcome, sizes(result)) == ("ok", [4, 2, 4])
    assert [finding.code for finding in result.attempts[1].findings] == ["deadlock"], str(result)
    assert "which is wrong (the job was restarted)" in str(result)


def test_a_prefix_made_of_the_restart_count_hangs_once_a_node_is_back():
    def program(rank):
        count = os.environ["TORCHELASTIC_RESTART_COUNT"]
        store = dist.PrefixStore(count, dist.distributed_c10d._get_default_store())
        store.set(str(rank), "here")
        time.sleep(6)
        store.wait([str(1 - rank)])

    assert run(program, nodes=2, max_restarts=1, faults=[loss()]).outcome == "ok"
    result = run(program, nodes=2, max_restarts=1, faults=[loss(more="for: 20s")])
    assert (result.outcome, result.restarts) == ("hang", 1)
    assert "TORCHELASTIC_RESTART_COUNT differed between the nodes" in result.notices[0]


@pytest.mark.parametrize(
    ("nodes", "more", "expected"),
    [
        (2, "", ([2, 2], [0, 6])),
        (2, "for: 5min", ([2, 2], [0, 306])),
        ("1:2", "for: 30s", ([2, 2], [0, 36])),
        ("1:2", "silent: true", ([2, 1], [0, 97])),
    ],
)
def test_when_the_next_attempt_starts_and_on_how_many_nodes(nodes, more, expected):
    result = run(train, nodes=nodes, max_restarts=1, timeout=60, faults=[loss(more=more)])
    assert (result.outcome, sizes(result), starts(result)) == ("ok", *expected)


@pytest.mark.usefixtures("warm")
def test_a_script_can_have_a_new_store_in_each_attempt(script, monkeypatch):
    source = """
        import time, torch.distributed as dist
        dist.init_process_group("gloo")
        for _ in range(10):
            time.sleep(4)
            dist.barrier()
    """
    monkeypatch.setenv("TORCH_DISABLE_SHARE_RDZV_TCP_STORE", "1")
    faults = [loss(more="for: 1min")]
    result = run(script(source), nodes="1:2", max_restarts=1, faults=faults, seed=1)
    assert (sizes(result), [finding.code for finding in result.findings]) == ([2, 1, 2], ["died"])


def test_a_job_with_too_few_nodes_is_not_restarted():
    result = run(train, 3, nodes="2:3", max_restarts=5, faults=[loss(1), loss(2)])
    assert (verdict(result), result.restarts) == (("crash", "died", [1, 2]), 0)
    assert "the job needs 2 nodes, and had 1" in result.notices[0]


def test_a_preempted_node_is_lost_and_a_preempted_rank_is_not():
    faults = (f"preempt: {{{whom}: 1, at: 5s}}" for whom in ("node", "rank"))
    found = [sizes(run(train, nodes="1:2", max_restarts=1, faults=[it])) for it in faults]
    assert found == [[2, 1], [2, 2]]


def test_a_fault_keeps_to_its_node_unless_it_names_an_attempt():
    faults = [loss(0), "node_loss: {node: 3, at: 1min}", "crash: {rank: 1, at: 3s, attempt: 2}"]
    result = run(train, 4, nodes="1:4", max_restarts=3, faults=faults)
    assert (result.passed, sizes(result)) == (True, [4, 3, 2, 2])
    assert [attempt.culprits for attempt in result.attempts] == [[0], [2], [1], []]


@pytest.mark.parametrize("cut", ["partition: {node: %d, at: 4.5s}", "cut: {node: %d, at: 4.5s}"])
@pytest.mark.parametrize(("node", "outcome", "culprits"), [(0, "ok", []), (3, "hang", [2])])
def test_a_broken_link_stays_with_its_node(cut, node, outcome, culprits):
    faults = [cut % node, loss(0)]
    last = run(train, 4, nodes="1:4", max_restarts=1, timeout=9, faults=faults).attempts[1]
    assert (last.outcome, last.culprits) == (outcome, culprits)


@pytest.mark.parametrize("data", ["true", "false"])
def test_a_scenario_expects_all_to_mean_the_ranks_that_are_left(data):
    text = f"""
        world: 4
        nodes: 1:2
        data: {data}
        max_restarts: 1
        steps: [barrier, barrier]
        faults: [node_loss: {{node: 0, before: barrier, nth: 2}}]
        expect: {{ranks: {{all: {{status: finished}}, 3: {{status: finished}}}}}}
    """
    result = scenario(text)
    assert (result.outcome, sizes(result)) == ("ok", [4, 2])
    assert result.unmet == ["<scenario>: expect.ranks.3: rank 3 was not in the last attempt"]
    assert sizes(scenario(text, nodes=2)) == [4, 4]


def test_a_result_with_attempts_of_different_sizes_is_saved_and_shown(tmp_path):
    def program(rank):
        assert rank != 3
        time.sleep(10)
        assert dist.get_world_size() == 4

    result = run(program, 4, nodes="1:4", max_restarts=1, faults=["node_loss: {node: 0, at: 1ms}"])
    assert (result.outcome, sizes(result)) == ("crash", [4, 3])
    result.save(file := tmp_path / "result.json")
    result.save_perfetto(tmp_path / "perfetto.json")
    page = render_page(read_result(str(file))).decode()
    assert '"world":4' in page
    assert '"world":3' in page


def needs_two_ranks(rank):
    dist.barrier()
    assert dist.get_world_size() == 2


def test_a_sweep_finds_what_fails_on_fewer_ranks_and_a_replay_repeats_it(tmp_path):
    options = {"nodes": "1:2", "max_restarts": 1, "isolation": "thread", "workers": 1}
    saved = tmp_path / "replay.json"
    found = dryrank.explore(
        needs_two_ranks, 2, "gloo", faults=["node_loss"], sweep=True, save=saved, **options
    )
    assert not found.passed
    assert json.loads(saved.read_text())["options"]["min_nodes"] == 1
    assert sizes(dryrank.replay(saved)) == [2, 1]


@pytest.mark.ranks(
    2, backend="gloo", nodes="1:2", max_restarts=1, faults="node_loss: {node: 0, before: barrier}"
)
def test_a_marked_test_goes_on_with_fewer_ranks():
    dist.barrier()
    assert dist.get_world_size() == 1


@pytest.mark.parametrize("written", ["1:3", " 1 : 3 ", (1, 3), [1, "3"]])
def test_a_range_of_nodes_is_text_or_a_pair(written):
    assert NodeRange.read(written) == (1, 3)


@pytest.mark.parametrize("nodes", ["3:2", "0:2", "1:", "1:2:4", "1-2", (), 1.5, True, (1, None)])
def test_other_values_for_nodes_are_refused(nodes):
    with pytest.raises(InputError, match="number of nodes must be"):
        run(print, nodes=nodes)


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ("steps: [barrier], groups: {a: [0, 3]}", "needs rank 3, and the world may shrink to 2"),
        ("steps: [barrier], mesh: {data: 4}", "needs rank 3"),
        ("steps: [new_group: {as: a, members: [1, 2]}]", "needs rank 2"),
        ("steps: [barrier], cluster: {nodes: 4}", "the job starts on 2, and `cluster` has 4"),
    ],
)
def test_scenarios_that_cannot_be_elastic_are_refused(keys, cause):
    with pytest.raises(InputError, match=cause):
        scenario(f"{{world: 4, nodes: '1:2', {keys}}}")


@pytest.mark.slow
@pytest.mark.usefixtures("warm")
@pytest.mark.parametrize(
    ("name", "fault"),
    [("checkpoint_on_preemption", "preempt"), ("resumes_on_fewer_ranks", "node_loss")],
)
def test_the_ready_scenarios_survive_their_sweeps(name, fault):
    assert dryrank.explore(READY / f"{name}.yaml", faults=[fault], sweep=True).passed


@pytest.mark.slow
@pytest.mark.usefixtures("warm")
def test_the_ready_job_repeats_steps_if_its_preempted_rank_tells_nobody():
    fault = "preempt: {rank: 1, after: all_reduce, nth: 2}"
    options = {"args": ["--tell-nobody"], "max_restarts": 1, "timeout": 10, "faults": [fault]}
    result = run(READY / "preemptible.py", **options)
    assert result.ranks[0].stdout.count("step 0") == 2
