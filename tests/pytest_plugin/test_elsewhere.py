"""Marked tests in other interpreters: on real ranks, and on emulated ones that are no forks."""

import psutil
import pytest
import torch

CONFTEST = """
    import pytest

    def pytest_assertrepr_compare(left, right):
        return ["the project's own comparison", "differs"] * isinstance(left, complex)

    @pytest.fixture
    def own(rank, request, pytestconfig):
        assert pytestconfig.getoption("--tb") == request.config.option.tbstyle == "auto"
        return request.node.name, rank
"""
TESTS = """
    import threading
    MODE, LOCK = "plain", threading.Lock()

    @pytest.fixture
    def patched(monkeypatch):
        monkeypatch.setattr("test_inner.MODE", "patched")
        monkeypatch.setenv("MODE", "patched")

    @pytest.fixture
    def locked(rank):
        with LOCK:
            yield

    @pytest.fixture
    def lock():
        return threading.Lock()

    class TestAll:
        @pytest.mark.filterwarnings("error::FutureWarning")
        @pytest.mark.parametrize("double", [lambda it: 2 * it], ids=["x"])
        def test_passes(self, rank, own, patched, locked, tmp_path, caplog, double):
            print(os.getppid(), file=open("parents", "a"))
            assert (own, MODE, os.environ["MODE"]) == (("test_passes[x]", rank), *["patched"] * 2)
            assert (double(2), tmp_path.is_dir(), LOCK.locked()) == (4, True, True)
            with pytest.raises(FutureWarning):
                warnings.warn("", FutureWarning)

    def test_compares(rank):
        print(os.getppid(), file=open("parents", "a"))
        logging.warning("logged")
        assert {"b": rank} == {"b": 0}
        dist.barrier()

    def test_compares_as_the_project_does():
        assert 1j == 2j

    def test_skips(rank):
        pytest.skip() if rank else dist.barrier()

    def test_stays_at_home(lock): ...

    @pytest.mark.ranks(backend="nccl")
    def test_needs_gpus(rank):
        dist.all_reduce(torch.ones(1, device=rank))
"""


@pytest.mark.parametrize(
    "where", ["server", *(pytest.param(it, marks=pytest.mark.slow) for it in ("hardware", "fresh"))]
)
def test_the_same_tests_give_the_same_reports(session, script, monkeypatch, tmp_path, where):
    script(CONFTEST, "conftest.py")
    monkeypatch.setenv("DRYRANK_FORK", str(int(where == "server")))
    monkeypatch.setattr("emulator.launch.process_ranks._can_fork_the_caller", lambda: False)
    options = ["--dryrank-hardware=gloo"] * (where == "hardware")
    ran = session(TESTS, *options, world=2, isolation="process")
    lacks_gpus = where == "hardware" and torch.cuda.device_count() < 2
    assert ran.outcomes == {
        "test_passes[x]": "passed",
        "test_compares": "failed",
        "test_compares_as_the_project_does": "failed",
        "test_skips": "skipped",
        "test_stays_at_home": "failed",
        "test_needs_gpus": "skipped" if lacks_gpus else "passed",
    }, ran.out
    assert ran.text("test_compares").count("{'b': 1} != {'b': 0}") == 1
    assert "rank 1 failed first" in ran.text("test_compares")
    assert "logged" in ran.reports["test_compares"].caplog
    assert "the project's own comparison" in ran.text("test_compares_as_the_project_does")
    assert "`lock` cannot be pickled" in ran.text("test_stays_at_home")
    if where != "fresh":
        parents = set((tmp_path / "parents").read_text().split())
        assert len(parents) == {"server": 1, "hardware": 2}[where]
        assert not any(psutil.pid_exists(int(pid)) for pid in parents)
