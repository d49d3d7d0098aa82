"""Each backend's checks and plans, on specs alone."""

import subprocess
import sys

import pytest

from emulator.backends.call_policy import GroupIdentity
from emulator.backends.nccl.caller import LAZY, NCCL2
from emulator.backends.registry import BACKENDS, backend_named
from emulator.model.operations import OpKind
from tests.plain_calls import buffers, call, tensor

GLOO, NCCL, UCC = (backend_named(name).call_policy for name in ("gloo", "nccl", "ucc"))
ROW, WITH_GAPS = tensor(3), tensor(3, strides=(2,))
BYTE = tensor(1, dtype="uint8")


def test_the_policies_and_the_client_import_no_torch():
    probe = (
        "import sys, emulator.steps.without_data.lifecycle\n"
        "from emulator.backends.registry import BACKENDS\n"
        "[backend.call_policy for backend in BACKENDS]\n"
        "sys.exit('torch' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", probe], check=False).returncode == 0


@pytest.mark.parametrize("backend", BACKENDS, ids=lambda backend: backend.traits.name)
def test_a_plan_is_made_once_for_each_call(backend):
    spec = call("allreduce_", [ROW])
    plan = backend.call_policy.plan(spec)
    assert backend.call_policy.plan(spec) is plan
    assert plan.transfers[0].signature[:5] == (OpKind.ALL_REDUCE, "float32", ((3,),), 12, "SUM")


@pytest.mark.parametrize(
    ("policy", "spec", "error", "message"),
    [
        (GLOO, call("broadcast_", [ROW], root=2), RuntimeError, "invalid root rank: 2"),
        (GLOO, call("send", [WITH_GAPS], [], peer=1), RuntimeError, "has to be contiguous"),
        (GLOO, call("send", [ROW], [], peer=0), RuntimeError, "no connection from rank 0"),
        (
            GLOO,
            call("_allgather_base_", [ROW], [tensor(8)]),
            RuntimeError,
            r"invalid tensor size at index 0 \(expected \(3\), got \(4\)\)",
        ),
        (
            GLOO,
            call("gather_", [ROW], [ROW], root=1, list_lengths=(1,)),
            RuntimeError,
            "requires empty output on non-root",
        ),
        (NCCL, call("allreduce_", [tensor(3, gpu=None)]), ValueError, "must be CUDA and dense"),
        (NCCL, call("allreduce_", [WITH_GAPS]), ValueError, "Tensors must be contiguous"),
        (NCCL, call("recv_any_source_", [], [ROW]), NotImplementedError, "recvAnysource"),
        (NCCL, call("_allgather_base_", [ROW], [ROW]), ValueError, "world_size times"),
        (NCCL2, call("send", [tensor(2, 3, strides=(1, 2))], [], peer=1), ValueError, "contiguous"),
        (UCC, call("allreduce_coalesced_", [ROW, ROW]), ValueError, "allreduce_coalesced"),
        (UCC, call("alltoall_base_", [tensor(4)], [tensor(2)]), RuntimeError, "the output 8"),
        (
            UCC,
            call("alltoall_base_", [ROW], [ROW], input_splits=(4, -1), output_splits=(1, 2)),
            RuntimeError,
            "negative",
        ),
        (UCC, call("_reduce_scatter_base_", [ROW], [ROW]), RuntimeError, "2 times the 12 bytes"),
    ],
)
def test_bad_arguments_raise_at_the_call(policy, spec, error, message):
    with pytest.raises(error, match=message):
        policy.plan(spec)


@pytest.mark.parametrize(
    ("dtype", "op", "on_gloo", "on_nccl", "on_ucc"),
    [
        ("int16", "SUM", "Invalid scalar type", "process group: Short", "data type for UCC"),
        ("float32", "BAND", "non-integral dtype", "BAND with NCCL", "not supported"),
        ("bool", "AVG", "desired output type Bool", "boolean inputs", "boolean inputs"),
    ],
)
def test_a_bad_reduction_takes_its_number_and_then_fails(dtype, op, on_gloo, on_nccl, on_ucc):
    spec = call("allreduce_", [tensor(3000, dtype=dtype)], reduce_op=op)
    (transfer,) = GLOO.plan(spec).transfers
    assert on_gloo in (transfer.rejected or transfer.error_on_arrival)
    for policy, message in ((NCCL, on_nccl), (UCC, on_ucc)):
        policy.plan(spec)
        with pytest.raises((RuntimeError, TypeError, ValueError), match=message):
            policy.check_launch(spec, position=1)


def test_gloo_reduce_scatters_by_one_all_reduce_for_each_share_and_nccl_by_one_operation():
    spec = call("reduce_scatter_", [ROW, ROW], [ROW], list_lengths=(2,))
    assert [each.signature.shapes for each in GLOO.plan(spec).transfers] == [((3,),)] * 2
    assert [each.signature.shapes for each in NCCL.plan(spec).transfers] == [((2, 3),)]
    assert GLOO.signatures(spec) == [each.signature for each in GLOO.plan(spec).transfers]


def test_gloo_accepts_memory_with_gaps_and_the_plan_says_so():
    assert GLOO.plan(call("allreduce_", [WITH_GAPS])).misuse.code == "strided-tensor"
    assert GLOO.plan(call("allreduce_", [ROW])).misuse is None


@pytest.mark.parametrize("policy", [GLOO, NCCL, UCC], ids=lambda policy: policy.name)
def test_an_uneven_exchange_is_cut_and_put_together_by_its_splits(policy):
    sides = [tensor(3, dtype="uint8")], [tensor(4, dtype="uint8")]
    spec = call("alltoall_base_", *sides, input_splits=(1, 2), output_splits=(1, 3))
    tensors, plan = buffers([b"abc"], [b"...."]), policy.plan(spec)
    (bound,) = plan.bind(spec, tensors).transfers
    assert (plan.transfers[0].signature.sends, bound.read_payload()) == ((1, 2), (b"a", b"bc"))
    bound.receive((b"a", b"xyz"))
    assert tensors.targets == [b"axyz"]


@pytest.mark.parametrize("policy", [GLOO, NCCL, UCC], ids=lambda policy: policy.name)
@pytest.mark.parametrize(("position", "reads", "writes"), [(0, 0, 1), (1, 1, 0)])
def test_a_broadcasts_root_only_reads_and_the_others_only_write(policy, position, reads, writes):
    spec = call("broadcast_", [BYTE], root=1, position=position)
    bound = policy.plan(spec).bind(spec, buffers([b"a"]))
    assert (len(bound.reads), len(bound.writes)) == (reads, writes)


def test_only_some_backends_take_a_calls_own_timeout():
    spec = call("barrier", timeout_ms=5)
    timeouts = [policy.timeout_of(spec, 7) for policy in (GLOO, NCCL, NCCL2, UCC)]
    assert timeouts == [5_000_000, 7, 5_000_000, 7]


def test_nccls_names_pick_its_implementations():
    assert NCCL.implementation("nccl-lazy", {}) is LAZY
    assert LAZY.of_a_split() is NCCL2


def test_uccs_variable_lists_the_operations_whose_wait_blocks():
    identity, variables = (
        GroupIdentity(0, "0", "", 0),
        {"TORCH_UCC_BLOCKING_WAIT": "AllGather_base"},
    )
    assert UCC.settings(identity, variables).blocking_kinds == {OpKind.ALL_GATHER, OpKind.BARRIER}
