"""How a diagnosis tells apart groups that have the same members."""

import re

import pytest
import torch.distributed as dist

from tests.running import run


def named():
    return [dist.new_group([0, 1], group_desc=name) for name in ("data", "model")]


def on_two_lines():
    first = dist.new_group([0, 1])
    return [first, dist.new_group([0, 1])]


def in_a_loop():
    return [dist.new_group([0, 1]) for _ in range(2)]


def made_at(function, offset):
    return f"made at test_group_labels.py:{function.__code__.co_firstlineno + offset}"


@pytest.mark.parametrize(
    ("make", "labels"),
    [
        (named, {"data", "model"}),
        (on_two_lines, {made_at(on_two_lines, 1), made_at(on_two_lines, 2)}),
        (in_a_loop, {f"#1 {made_at(in_a_loop, 1)}", f"#2 {made_at(in_a_loop, 1)}"}),
    ],
)
def test_groups_with_the_same_members_get_labels(make, labels):
    result = run(lambda rank: dist.barrier(make()[rank]))
    assert (
        set(re.findall(r"the group of ranks 0-1 \((.*?)\)", result.findings[0].message)) == labels
    )


def test_a_group_that_its_members_identify_gets_no_label():
    def program(rank):
        pair = dist.new_group([0, 1], group_desc="pair")
        dist.barrier(pair if rank == 0 else None)

    assert "on the group of ranks 0-1 while" in run(program, 3).findings[0].message
