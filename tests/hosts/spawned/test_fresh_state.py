"""What a parent has changed reaches its ranks by `fork`, and not by `spawn`."""

import pytest

import dryrank

SCRIPT = """
    import sys, torch, torch.multiprocessing as mp
    import operators, settings

    def work(rank):
        print(settings.RATE, torch.get_default_dtype(), operators.NAME)

    if __name__ == "__main__":
        settings.RATE = 2
        torch.set_default_dtype(torch.float64)
        mp.start_processes(work, nprocs=2, start_method=sys.argv[1])
"""
OPERATORS = """
    import torch
    torch.library.define(NAME := "own::twice", "(Tensor x) -> Tensor")
"""


@pytest.mark.parametrize(
    ("method", "seen"), [("spawn", "1 torch.float32"), ("fork", "2 torch.float64")]
)
def test_a_rank_sees_what_a_real_one_would(script, warm, method, seen):
    script("RATE = 1", "settings.py")
    script(OPERATORS, "operators.py")
    result = dryrank.run(script(SCRIPT), 1, args=[method])
    assert [rank.stdout for rank in result.ranks] == [f"{seen} own::twice\n"] * 2, str(result)
