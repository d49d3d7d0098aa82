"""Finding the UCC library, and saying so where it is missing."""

import pytest
import torch.distributed as dist

from hwmode.ucc import library


@pytest.fixture
def prefix(tmp_path, monkeypatch):
    (tmp_path / "lib").mkdir()
    monkeypatch.setenv("DRYRANK_UCC", str(tmp_path))
    return tmp_path


def test_the_variable_names_a_prefix(prefix):
    assert f"DRYRANK_UCC leads to no {prefix}/lib/libucc.so.1; install it with" in library.lack()
    (prefix / "lib/libucc.so.1").touch()
    assert library.lack() is None


def test_without_the_variable_the_loaders_path_counts(prefix, monkeypatch):
    (prefix / "lib/libucc.so.1").touch()
    monkeypatch.delenv("DRYRANK_UCC")
    monkeypatch.setenv("LD_LIBRARY_PATH", str(prefix / "lib"))
    assert library.lack() is None


@pytest.mark.skipif(dist.is_ucc_available(), reason="this torch has its own group")
def test_a_run_that_lacks_the_library_gives_no_verdict(prefix, script, command):
    script("{world: 1, backend: ucc, steps: [barrier]}", "steps.yaml")
    script("{world: 1, script: train.py}", "script.yaml")
    script("import torch.distributed as dist; dist.init_process_group('ucc')")
    status, out, _ = command("run", "--hardware", "steps.yaml", "script.yaml")
    assert status == 3
    assert out.count("micromamba create --yes --prefix ~/ucc --channel conda-forge ucc") == 2
