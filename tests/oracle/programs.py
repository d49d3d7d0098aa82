"""Programs of collectives as data, so that both the emulator and real Gloo can run them."""

import re
import time
import warnings
from dataclasses import dataclass

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional

DTYPES = [
    "float32",
    "float64",
    "float16",
    "bfloat16",
    "int8",
    "uint8",
    "int32",
    "int64",
    "bool",
    "int16",
    "complex64",
]
REDUCE_OPS = ["SUM", "AVG", "PRODUCT", "MIN", "MAX", "BAND", "BOR", "BXOR", "PREMUL_SUM"]
FLAWS = ["root", "length", "shape", "dtype", "splits", "tag"]


@dataclass(frozen=True)
class Step:
    operation: str
    dtype: str = "float32"
    shape: tuple = (3,)
    reduce_op: str = "SUM"
    root: int = 0
    group: int = 0
    is_async: bool = False
    transposed: bool = False
    flaw: str | None = None
    salt: int = 0


class Stage:
    """One rank's view of one step."""

    def __init__(self, step, group, rank):
        self.step, self.group = step, group
        self.me, self.size = group.rank(), group.size()
        self.root = self.size + 2 if step.flaw == "root" else step.root % self.size
        self.is_root = self.me == self.root
        self.common = {"group": group, "async_op": step.is_async}
        self._random = torch.Generator().manual_seed(step.salt * 100 + rank)

    @property
    def op(self):
        if self.step.reduce_op == "PREMUL_SUM":
            return dist._make_nccl_premul_sum(2.0)
        return getattr(dist.ReduceOp, self.step.reduce_op)

    def tensor(self, times=1, rows=None, flawed=False):
        first, *rest = self.step.shape
        shape = [(first * times if rows is None else rows), *rest]
        dtype = getattr(torch, self.step.dtype)
        if flawed and self.step.flaw == "shape":
            shape[0] += 1
        if flawed and self.step.flaw == "dtype":
            dtype = torch.int64 if dtype is torch.float64 else torch.float64
        values = (torch.randn(shape, generator=self._random) * 9).to(torch.float64)
        if not (dtype.is_floating_point or dtype.is_complex):
            values = values.long()
        return (values.t().contiguous().t() if self.step.transposed else values).to(dtype)

    def tensors(self):
        count = self.size + (self.step.flaw == "length")
        return [self.tensor(flawed=index == count - 1) for index in range(count)]

    @property
    def only_the_root_calls(self):
        """The others would wait for a root whose list is refused."""
        return self.step.flaw in ("length", "shape", "dtype")


def all_reduce(s, out):
    out.append(s.tensor())
    return dist.all_reduce(out[0], s.op, **s.common)


def all_reduce_coalesced(s, out):
    out += [s.tensor(), s.tensor(2, flawed=True)]
    return dist.all_reduce_coalesced(out, s.op, **s.common)


def sparse_all_reduce(s, out):
    dense = s.tensor()
    sparse = (dense * (torch.arange(dense.numel()).view(dense.shape) % 3 == s.me)).to_sparse()
    out.append(sparse)
    return dist.all_reduce(sparse, s.op, **s.common)


def reduce(s, out):
    out.append(s.tensor())
    return dist.reduce(out[0], group_dst=s.root, op=s.op, **s.common)


def broadcast(s, out):
    out.append(s.tensor())
    return dist.broadcast(out[0], group_src=s.root, **s.common)


def all_gather(s, out):
    out += s.tensors()
    return dist.all_gather(out, s.tensor(), **s.common)


def all_gather_into_tensor(s, out):
    out.append(s.tensor(s.size, flawed=True))
    return dist.all_gather_into_tensor(out[0], s.tensor(), **s.common)


def all_gather_coalesced(s, out):
    lists = [[tensor, s.tensor(2)] for tensor in s.tensors()]
    out += [tensor for pair in lists for tensor in pair]
    return dist.all_gather_coalesced(lists, [s.tensor(), s.tensor(2)], **s.common)


def gather(s, out):
    if s.is_root or not s.only_the_root_calls:
        out += s.tensors() if s.is_root else []
        return dist.gather(s.tensor(), out or None, group_dst=s.root, **s.common)
    return None


def scatter(s, out):
    if s.is_root or not s.only_the_root_calls:
        out.append(s.tensor())
        return dist.scatter(
            out[0], s.tensors() if s.is_root else None, group_src=s.root, **s.common
        )
    return None


def reduce_scatter(s, out):
    out.append(s.tensor(flawed=True))
    inputs = [s.tensor() for _ in s.tensors()]
    return dist.reduce_scatter(out[0], inputs, s.op, **s.common)


def reduce_scatter_tensor(s, out):
    out.append(s.tensor())
    return dist.reduce_scatter_tensor(out[0], s.tensor(s.size, flawed=True), s.op, **s.common)


def coalescing_manager(s, out):
    out += (
        [s.tensor(s.size), s.tensor(2 * s.size)] if s.step.root % 2 else [s.tensor(), s.tensor(2)]
    )
    with dist._coalescing_manager(s.group):
        for times, output in enumerate(out, start=1):
            if s.step.root % 2:
                dist.all_gather_into_tensor(output, s.tensor(times), group=s.group)
            else:
                dist.reduce_scatter_tensor(output, s.tensor(times * s.size), group=s.group)


def all_to_all(s, out):
    out += s.tensors()
    return dist.all_to_all(out, [s.tensor() for _ in range(s.size)], **s.common)


def all_to_all_single(s, out):
    out.append(s.tensor(s.size, flawed=True).contiguous())
    return dist.all_to_all_single(out[0], s.tensor(s.size), **s.common)


def all_to_all_splits(s, out):
    sends = [(s.me + 2 * peer + s.step.salt) % 3 for peer in range(s.size)]
    receives = [(peer + 2 * s.me + s.step.salt) % 3 for peer in range(s.size)]
    out.append(s.tensor(rows=sum(receives), flawed=True).contiguous())
    own = s.tensor(rows=sum(sends)).contiguous()
    sends += [0] * (s.step.flaw == "splits")
    return dist.all_to_all_single(out[0], own, receives, sends, **s.common)


def ring(s, out):
    if s.size > 1:
        out.append(s.tensor())
        where = {"group": s.group, "tag": -1 if s.step.flaw == "tag" else s.step.salt}
        send = dist.P2POp(dist.isend, s.tensor(), group_peer=(s.me + 1) % s.size, **where)
        recv = dist.P2POp(dist.irecv, out[0], group_peer=(s.me - 1) % s.size, **where)
        for work in dist.batch_isend_irecv([send, recv]):
            work.wait()


def objects(s, out):
    root, own = s.step.root % s.size, {"from": s.me, "text": "x" * (s.me * s.step.salt)}
    everyone, shared, mine = [None] * s.size, [own, s.me], [None]
    at_root = [None] * s.size if s.me == root else None
    dist.all_gather_object(everyone, own, s.group)
    dist.broadcast_object_list(shared, group_src=root, group=s.group)
    dist.gather_object(own, at_root, group_dst=root, group=s.group)
    dist.scatter_object_list(mine, everyone[::-1], group_src=root, group=s.group)
    out += [everyone, shared, at_root, mine]


def functional_collectives(s, out):
    calls = [
        lambda: functional.all_reduce(s.tensor(), "sum", s.group),
        lambda: functional.all_gather_tensor(s.tensor(), 0, s.group),
        lambda: functional.reduce_scatter_tensor(s.tensor(s.size), "max", 0, s.group),
        lambda: functional.all_to_all_single(s.tensor(s.size), None, None, s.group),
        lambda: functional.broadcast(s.tensor(), 0, s.group),
    ]
    out.append(functional.wait_tensor(calls[s.step.salt % len(calls)]()))


def barrier(s, out):
    # Gloo's barrier raises the error of any earlier work that its threads have yet to clear.
    dist.all_reduce(torch.ones(1), group=s.group)
    time.sleep(0.05)
    if s.step.root % 2:
        return dist.monitored_barrier(s.group)
    return dist.barrier(**s.common)


OPERATIONS = {
    function.__name__: function
    for function in (
        all_reduce,
        all_reduce_coalesced,
        sparse_all_reduce,
        reduce,
        broadcast,
        all_gather,
        all_gather_into_tensor,
        all_gather_coalesced,
        gather,
        scatter,
        reduce_scatter,
        reduce_scatter_tensor,
        coalescing_manager,
        all_to_all,
        all_to_all_single,
        all_to_all_splits,
        ring,
        objects,
        functional_collectives,
        barrier,
    )
}


def plain(value):
    """A tensor as its very bits, so that -0.0 and the last place count."""
    if not isinstance(value, torch.Tensor):
        return value
    if value.is_sparse:
        return value.is_coalesced(), plain(value._indices()), plain(value._values())
    if value.is_floating_point():
        value = torch.where(value.isnan(), 12345.0, value)  # a NaN's own bits are not specified
    flat = value.flatten().clone(memory_format=torch.contiguous_format)
    return str(value.dtype), tuple(value.shape), bytes(flat.view(torch.uint8).tolist())


def perform(rank, steps):
    """For each step, the error if any, and what was left in its outputs."""
    world = dist.get_world_size()
    subgroups = [dist.new_group(members) for members in ([0, world - 1], [1])]
    groups = [dist.group.WORLD, dist.group.WORLD, *subgroups]
    outcomes = []
    for step in steps:
        group = groups[step.group]
        if group == dist.GroupMember.NON_GROUP_MEMBER:
            continue
        outputs, error = [], None
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                if pending := OPERATIONS[step.operation](Stage(step, group, rank), outputs):
                    pending.wait()
        except Exception as raised:
            # Failed checks give the time of day, or the folder in which torch was built.
            text = re.sub(r"^.*?(?=Check failed)|/\S*(?=/third_party)", "", str(raised))
            error = type(raised).__name__, text
            if step.operation == "reduce_scatter":
                outputs.clear()  # its other all-reduces may or may not be over by now
        outcomes.append((step, error, [plain(output) for output in outputs]))
    dist.all_reduce(torch.ones(1))
    for group in subgroups:
        dist.destroy_process_group(group)
    return outcomes
