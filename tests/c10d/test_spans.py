import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st

from emulator.c10d.tensors.spans import SpanIndex, overlaps
from tests.running import run

MEMORY = torch.zeros(300)
views = st.builds(
    lambda start, length, step: MEMORY[start : start + length : step],
    st.integers(0, 299),
    st.integers(0, 200),
    st.integers(1, 3),
)


@settings(max_examples=50)
@given(held=st.lists(views, min_size=8, max_size=20), asked=views, gone=st.sets(st.integers(0, 7)))
def test_an_index_finds_all_that_overlap_and_none_that_are_gone(held, asked, gone):
    index = SpanIndex()
    for number, tensor in enumerate(held):
        index.add(number, [tensor])
    for number in gone:
        index.discard(number)
    overlapping = {number for number, tensor in enumerate(held) if overlaps(asked, [tensor])}
    assert overlapping - gone <= set(index.near(asked)) <= set(range(len(held))) - gone


def test_one_race_is_found_among_many_operations_in_flight():
    def program(rank, row):
        rows = torch.zeros(41, 4)
        works = [dist.all_reduce(rows[at], async_op=True) for at in range(40)]
        rows[row, 2] = 1
        for work in works:
            work.wait()

    assert [it.code for it in run(program, 2, args=(17,)).findings] == ["output-touched"]
    assert run(program, 2, args=(40,)).findings == []
