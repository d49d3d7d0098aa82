import pickle
import random

import numpy as np
import pytest
import torch
import torch.distributed as dist

from tests.running import run, values

DRAWS = {
    "python": lambda: (random.random(), random.randrange(10**9)),
    "python-spare-normal": lambda: random.gauss(0, 1),
    "python-state": lambda: hash(random.getstate()[1]),
    "numpy": lambda: np.random.rand(),
    "numpy-spare-normal": lambda: np.random.randn(),
    "torch-spare-double": lambda: torch.empty(1, dtype=torch.float64).normal_().item(),
    "torch-spare-float": lambda: torch.empty(1).normal_().item(),
}


def draw_between_barriers(draw):
    """Every other turn draws nothing."""
    return [(draw(), dist.barrier(), dist.barrier())[0] for _ in range(5)]


def test_ranks_on_threads_draw_what_processes_draw():
    def program(rank):
        return {name: draw_between_barriers(draw) for name, draw in DRAWS.items()}

    assert values(program) == values(program, isolation="process")


def test_a_function_that_was_stored_before_the_run_draws_from_the_ranks_stream():
    def program(rank, draw=random.random):
        return draw_between_barriers(draw)

    assert values(program) == values(lambda rank: draw_between_barriers(lambda: random.random()))


@pytest.mark.parametrize("kind", [np.random.MT19937, np.random.PCG64])
def test_a_rank_keeps_the_bit_generator_that_it_installs(kind):
    def program(rank):
        np.random.set_bit_generator(kind(rank))
        return draw_between_barriers(np.random.randn)

    expected = [np.random.RandomState(kind(rank)).randn(5).tolist() for rank in range(2)]
    assert values(program) == expected


def test_the_caller_keeps_its_spare_normals_and_its_functions():
    def stream(pause):
        random.seed(1)
        np.random.seed(1)
        return [(random.gauss(0, 1), np.random.randn(), pause(), pause())[:2] for _ in range(3)]

    assert stream(lambda: run(lambda rank: random.random())) == stream(lambda: None)
    assert type(random.random) is type(len)


def test_a_rank_can_pickle_a_function_of_the_random_module():
    def program(rank):
        return pickle.loads(pickle.dumps(random.random))() == random.random()

    assert values(program) == [True, True]


def test_a_generator_that_holds_numpys_bit_generator_draws_from_the_ranks_stream():
    held = np.random.Generator(np.random.get_bit_generator())
    drawn = values(lambda rank: draw_between_barriers(held.random))
    assert drawn == values(lambda rank: draw_between_barriers(np.random.rand))


def test_a_rank_keeps_its_spare_normal_at_a_position_that_it_has_been_at():
    def program(rank):
        np.random.seed(0)
        _, second = np.random.randn(2)
        dist.barrier()
        np.random.seed(0)
        np.random.randn()
        dist.barrier()
        return np.random.randn() == second

    assert values(program) == [True, True]
