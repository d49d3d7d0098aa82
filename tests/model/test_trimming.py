"""A trace that is trimmed to almost nothing tells the same as a whole one."""

import gc
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from hypothesis import example, given, settings
from hypothesis import strategies as st

import dryrank
from dryrank.result import trace_of
from emulator.model.trace import trimming
from emulator.model.trace.calls import Call
from emulator.model.trace.rank_events import GpuWork
from tests.running import run


def on(ranks, step, **options):
    return {step: {**options, "ranks": ranks}}


RING = [{"isend": {"dst": "next"}}, {"recv": {"src": "previous"}}, "wait"]
SENDS_FIRST = [
    {"send": {"dst": "next", "group": "inner"}},
    {"recv": {"src": "previous", "group": "inner"}},
]
TWO_LINES = [on(0, "all_reduce"), on("1-3", "all_reduce")]
ANOTHER_SHAPE = [on(0, "all_reduce", shape=[2, 3]), on("1-3", "all_reduce", shape=[3, 2])]
ANOTHER_OP = [on(2, "all_reduce", op="max"), on("0-1,3", "all_reduce")]
ANOTHER_DTYPE = [on(0, "send", dst=1, dtype="int32"), on(1, "recv", src=0)]
ANOTHER_TAG = [on(2, "send", dst=3, tag=1), on(3, "recv", src=2)]
PIECES = [
    *([name] for name in ("all_reduce", "broadcast", "gather", "all_to_all_single", "barrier")),
    *([{"all_reduce": {"group": group}}] for group in ("inner", "outer")),
    [{"all_reduce": {"async_op": True}}] * 3 + ["wait"],
    [on(0, "send", dst=3), on(3, "recv", src=0)],
    [{"compute": {"for": "1s", "ranks": 1}}],
    [{"try": [{"all_reduce": {"group": "inner"}}], "except": [{"compute": "1s"}]}],
    *(RING, SENDS_FIRST, TWO_LINES),
]
ODDITIES = [
    *([], [], [on(2, "exit")], [on(1, "all_reduce")], [on(0, "isend", dst=2)]),
    *(ANOTHER_SHAPE, ANOTHER_OP, ANOTHER_DTYPE, ANOTHER_TAG, SENDS_FIRST),
]
FAULTS = [
    *({kind: {}} for kind in ("crash", "stall", "skip", "repeat", "swap", "wrong_dtype")),
    {"slow": {"by": "90s"}},
]
loops = st.lists(st.sampled_from(PIECES), min_size=1, max_size=3).map(
    lambda pieces: [step for piece in pieces for step in piece]
)
faults = st.builds(
    lambda fault, rank, nth: [
        {kind: {"rank": rank, "before": "any", "nth": nth, **more} for kind, more in fault.items()}
    ],
    st.sampled_from(FAULTS),
    st.integers(0, 3),
    st.integers(1, 30),
)


def keeping(calls):
    return mock.patch.multiple(trimming, MOST_KEPT=calls, FEWEST_KEPT=1)


def all_that_it_tells(result):
    counts = [
        (result.count(kind, rank=rank), result.bytes(kind, rank=rank, group="default"))
        for kind in ("any", "all_reduce", "send")
        for rank in (None, 0, 3)
    ]
    trace = result.trace
    calls = len(trace["calls"]) + trace["calls_left_out"]
    told = result.outcome, result.culprits, result.findings, result.unmet, result.faults
    return *told, result.digest, counts, calls, trace["choices"], trace["waits"] is None


def check(before, oddity, after, faults, backend, ignore=(), seed=0):
    scenario = {
        "mesh": {"outer": 2, "inner": 2},
        "backend": backend,
        "timeout": "1min",
        "data": seed == 0,
        "steps": [{"repeat": 4, "steps": before}, *oddity, {"repeat": 6, "steps": after}],
        "faults": faults,
        "ignore": list(ignore),
        "expect": {"counts": {"any": 0}, "ranks": {"1": {"group": "inner", "counts": {"any": 0}}}},
    }
    whole = all_that_it_tells(dryrank.run(scenario, seed=seed))
    with keeping(1):
        result = dryrank.run(scenario, seed=seed)
        assert all_that_it_tells(result) == whole
    return result


def any_program(test):
    backends = st.sampled_from(["gloo", "nccl", "ucc"])
    silenced = st.sets(st.sampled_from(["reduce-op-mismatch", "dtype-mismatch"]))
    oddities, seeds = st.sampled_from(ODDITIES), st.integers(0, 9)
    return given(loops, oddities, loops, st.just([]) | faults, backends, silenced, seeds)(test)


@settings(max_examples=15)
@any_program
@example(TWO_LINES, [], ["barrier"], [], "gloo", (), 0)
def test_trimming_changes_no_result(before, oddity, after, faults, backend, ignore, seed):
    check(before, oddity, after, faults, backend, ignore, seed)


@pytest.mark.slow
@settings(max_examples=200)
@any_program
def test_nor_of_many_more_programs(before, oddity, after, faults, backend, ignore, seed):
    check(before, oddity, after, faults, backend, ignore, seed)


@pytest.mark.parametrize(
    ("oddity", "backend", "code"),
    [
        (ANOTHER_OP, "gloo", "reduce-op-mismatch"),
        (ANOTHER_DTYPE, "gloo", "dtype-mismatch"),
        (ANOTHER_TAG, "nccl", "tags-ignored"),
        (SENDS_FIRST, "nccl", "relies-on-buffering"),
    ],
)
def test_an_early_mistake_that_nobody_noticed_is_still_found(oddity, backend, code):
    pair = [
        on("0,2", "send", dst="next", group="inner"),
        on("1,3", "recv", src="previous", group="inner"),
    ]
    result = check(pair, oddity, [*pair, "barrier"], [], backend)
    assert [finding.code for finding in result.findings] == [code]
    assert trace_of(result).trimmed.calls > len(trace_of(result).calls)


def calls_in_memory():
    gc.collect()
    return list(map(type, gc.get_objects())).count(Call)


def train(rank, steps):
    peer, tensor = (
        1 - rank,
        torch.ones(2, 3, device="cuda" if dist.get_backend() == "nccl" else "cpu"),
    )
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(3, 1).to(tensor.device))
    for _ in range(steps):
        with dryrank.mark("step"):
            model(tensor).sum().backward()
            dist.all_reduce(tensor.view(3, 2) if rank else tensor)
        for call in (dist.send, dist.recv)[:: -1 if rank else 1]:
            call(tensor, peer)
        tensor.fill_(1).sum().item()
    return calls_in_memory() if rank == 0 else None


@pytest.mark.parametrize("backend", ["gloo", "nccl"])
def test_a_long_run_holds_on_to_few_calls_and_counts_them_all(backend):
    others = calls_in_memory()
    with keeping(4):
        result = run(train, backend=backend, args=(120,), seed=1)
    trace = trace_of(result)
    assert [finding.code for finding in result.findings] == ["shape-differs"]
    assert result.count("all_reduce", mark="step") == 2 * 2 * 120
    assert result.bytes("send", rank=1) == 24 * 120
    assert result.values[0] - others < 100
    events = [each for each in trace.events if not isinstance(each.event, GpuWork)]
    assert max(len(trace.calls), len(events), len(trace.choices)) < 100


def test_large_worlds_keep_fewer_calls_of_each_rank():
    assert list(map(trimming.calls_kept, (4, 128, 1024, 131_072))) == [2000, 2000, 250, 2]
