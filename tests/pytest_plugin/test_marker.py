import os
import re
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from tests.sessions import each_host, run_pytest

CRASH = {"crash": {"rank": 1, "before": "all_reduce"}}


@each_host
@pytest.mark.ranks(3, backend="gloo")
def test_the_body_runs_on_every_rank(rank, world_size, host):
    dist.all_gather_object(ranks := [None] * world_size, (rank, os.getpid()))
    assert [each for each, _ in ranks] == [0, 1, 2]
    assert len({pid for _, pid in ranks}) == {"thread": 1, "process": 3}[host]


@pytest.mark.ranks(2)
def test_without_a_backend_the_body_makes_the_group(rank):
    assert not dist.is_initialized()
    dist.init_process_group("nccl")
    dist.all_reduce(total := torch.ones(1, device=rank))
    assert (total.item(), total.device.index) == (2, rank)


@pytest.mark.ranks(2, backend="gloo", nodes=2)
class TestMarkersAddUp:
    @pytest.mark.ranks(4, backend="ucc")
    @pytest.mark.parametrize(
        "backend", ["ucc", pytest.param("nccl", marks=pytest.mark.ranks(backend="nccl"))]
    )
    def test_the_closest_has_the_last_word(self, world_size, backend):
        assert (world_size, os.environ["LOCAL_WORLD_SIZE"]) == (4, "2")
        assert dist.get_backend() == backend


@pytest.mark.ranks(2, backend="gloo", timeout="90s", ignore=["slow-rank"])
@pytest.mark.filterwarnings("error::dryrank.FindingWarning")
def test_a_timeout_can_be_caught(rank):
    if rank == 1:
        time.sleep(100)
    began = time.monotonic()
    with pytest.raises(RuntimeError):
        dist.barrier()
    assert time.monotonic() - began == pytest.approx([90, 0][rank], abs=0.1)


@pytest.mark.ranks(2, backend="gloo", faults=[CRASH], max_restarts=1, expect={"restarts": 1})
def test_ranks_are_restarted(rank):
    dist.all_reduce(torch.ones(1))
    assert os.environ["TORCHELASTIC_RESTART_COUNT"] == "1"


def test_faults_and_expectations(session):
    ran = session(f"""
        crash = pytest.mark.ranks(faults=[{CRASH}], expect="crash")

        def reduce():
            dist.all_reduce(torch.ones(1))

        @crash
        def test_as_expected():
            reduce()

        @crash
        def test_never_fired():
            raise SystemExit(1)

        @crash
        def test_a_survivors_assertion(rank):
            try:
                reduce()
            except RuntimeError:
                assert rank == 0

        @crash
        def test_a_survivors_slip():
            try:
                reduce()
            except RuntimeError:
                recovr()

        @pytest.mark.ranks(faults="raise: {{rank: 1, before: all_reduce}}")
        def test_recovered(rank):
            try:
                reduce()
            except RuntimeError:
                if rank == 1:
                    raise

        @pytest.mark.ranks(expect="crash")
        def test_own_crash(rank):
            1 / rank

        @pytest.mark.ranks(expect={{"ranks": {{0: {{"error": "AssertionError"}}}}}})
        def test_named_assertion(rank):
            assert rank

        @pytest.mark.ranks(expect={{"outcome": "hang", "culprits": [1]}})
        def test_other_culprit(rank):
            rank == 2 or reduce()

        @pytest.mark.ranks(expect={{"values": 7}})
        def test_values(rank):
            return 7 + (rank == 2)

        @pytest.mark.ranks(max_restarts=1)
        def test_assertion_before_a_restart():
            assert os.environ["TORCHELASTIC_RESTART_COUNT"] == "1"
    """)
    passed = [name for name, outcome in ran.outcomes.items() if outcome == "passed"]
    assert passed == [
        f"test_{it}" for it in ("as_expected", "recovered", "own_crash", "named_assertion")
    ]
    assert "never fired" in ran.text("test_never_fired")
    assert "assert 2 == 0" in ran.text("test_a_survivors_assertion")
    assert "injected: crash on rank 1" in ran.text("test_a_survivors_assertion")
    assert "E           NameError" in ran.text("test_a_survivors_slip")
    assert "expect.culprits: the culprits are [2], not [1]" in ran.text("test_other_culprit")
    assert "expect.values: rank 2 has" in ran.text("test_values")
    assert "assert '0' == '1'" in ran.text("test_assertion_before_a_restart")
    assert ran.warnings == []


MISTAKES = {
    "0": "the world size must be a whole number from 1, not 0",
    "2, 'gloo'": "give the number of ranks once, and all else by name",
    "bakend='gloo'": "unknown argument 'bakend'; did you mean 'backend'?",
    "backend='mpi'": "unknown backend 'mpi'",
    "expect='hung'": "expect: unknown outcome 'hung'; did you mean 'hang'?",
    "faults={'crash': {'rank': 9, 'at': 1}}": "the fault {crash: {rank: 9, at: 1}}: ",
    "seeds=0": "`seeds` must be a number from 1",
    "timeout='soon'": "timeout: expected a duration",
}


def test_a_mistake_in_the_marker_names_its_line(session):
    tests = [f"@pytest.mark.ranks({it})\ndef test_{n}(): ...\n" for n, it in enumerate(MISTAKES)]
    ran = session("".join(tests) + "async def test_async(): ...\n")
    for n, cause in enumerate(MISTAKES.values()):
        place = f"test_inner.py:{4 + 2 * n}"
        assert ran.text(f"test_{n}").startswith(f"{place}: pytest.mark.ranks: {cause}")
    assert "the test must be a plain function" in ran.text("test_async")


SEEDED = """
    @pytest.fixture
    def given(tmp_path):
        for name in ("changed", "removed"):
            (tmp_path / name).write_text("as given")

    @pytest.mark.ranks(1, seeds={seeds})
    def test_it(tmp_path, given):
        assert (tmp_path / "changed").read_text() == "as given"
        (tmp_path / "changed").write_text("changed")
        (tmp_path / "removed").unlink()
        (tmp_path / "fresh").mkdir()
        with open("runs", "a") as runs:
            print("ran", file=runs)
"""


@pytest.mark.parametrize(
    ("seeds", "options", "runs"),
    [(3, [], 3), ([4, 9], [], 2), (3, ["--dryrank-seed=1"], 1), (None, ["--dryrank-seeds=2"], 2)],
)
def test_each_seed_is_a_run_with_a_clean_tmp_path(session, tmp_path, seeds, options, runs):
    assert session(SEEDED.format(seeds=seeds), *options).outcomes == {"test_it": "passed"}
    assert len((tmp_path / "runs").read_text().split()) == runs


def test_the_examples_in_the_docs_pass(script):
    root = Path(__file__).parents[2]
    text = (root / "README.md").read_text() + (root / "docs/pytest.md").read_text()
    examples = re.findall(r"```python\n(.*?)```", text, re.DOTALL)
    tests = [code for code in examples if "def test_" in code and "mp.spawn" not in code]
    ran = run_pytest(*(script(code, f"test_{n}.py") for n, code in enumerate(tests)))
    assert list(ran.outcomes.values()) == ["passed"] * 8
