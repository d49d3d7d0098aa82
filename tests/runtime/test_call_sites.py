import runpy
import types

import pytest
import torch
import torch.distributed as dist

from tests.running import lines, run


def run_rank(rank):
    dist.barrier()
    if rank == 0:
        dist.barrier()


def test_a_function_named_like_dryranks_own_entry_keeps_its_lines():
    (finding,) = run(run_rank, 2).findings
    lines = {location.line for location in finding.locations}
    assert run_rank.__code__.co_firstlineno + 3 in lines


LIBRARY = """
import functools
import torch.distributed as dist

def timed(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return function(*args, **kwargs)
    return wrapper

@timed
def all_reduce(tensor):
    dist.all_reduce(tensor)

@timed
def average(tensor):
    all_reduce(tensor)

def backward(loss):
    loss.backward()

def call(hook):
    hook()
"""


@pytest.fixture
def library(tmp_path):
    path = tmp_path / "site-packages/trainlib/engine.py"
    path.parent.mkdir(parents=True)
    path.write_text(LIBRARY)
    return types.SimpleNamespace(**runpy.run_path(str(path)))


def first_row(program):
    finding = run(program, 3).findings[0]
    row = finding.detail.rows[0]
    return finding, row.text, [place.source for place in row.places]


def test_a_library_is_named_with_its_line_before_the_users(library):
    def program(rank):
        if rank:
            library.average(torch.ones(2))

    finding, text, sources = first_row(program)
    assert text == "wait in all_reduce(float32[2]), called by trainlib"
    assert sources[:2] == ["all_reduce(tensor)", "library.average(torch.ones(2))"]
    assert "  trainlib/engine.py:17   all_reduce(tensor)" in finding.text
    assert lines(finding, 1)[0] == "library.average(torch.ones(2))"


def test_a_part_of_torch_is_named_with_the_library_that_ran_it(library):
    def program(rank):
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
        loss = model(torch.ones(1))
        if rank:
            library.backward(loss)

    assert ", called by DistributedDataParallel in trainlib" in first_row(program)[1]


def test_a_library_that_only_calls_the_user_back_is_not_named(library):
    def program(rank):
        if rank:
            library.call(lambda: dist.barrier())

    assert first_row(program)[1] == "wait in barrier()"


def with_barrier(function):
    def wrapper(*args, **kwargs):
        function(*args, **kwargs)
        dist.barrier()

    return wrapper


@with_barrier
def save(action):
    action()


@pytest.mark.parametrize(
    ("action", "inner"),
    [(dist.barrier, "action()"), (lambda: 1 / 0, None), (int, "dist.barrier()")],
)
def test_a_decorator_is_shown_only_where_it_makes_the_call_itself(action, inner):
    def program(rank):
        if rank:
            save(action)

    sources = first_row(program)[2]
    assert sources[1 if inner is None else 0 :][:2] == [inner or "action()", "save(action)"]


def test_a_decorator_that_decides_whether_to_call_is_shown():
    def on_rank_one(function):
        def wrapper(*args):
            if dist.get_rank() == 1:
                function(*args)

        return wrapper

    assert "function(*args)" in first_row(lambda rank: on_rank_one(dist.barrier)())[2]
