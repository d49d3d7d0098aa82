import re
from pathlib import Path

import pytest

from tests.loopback import can_isolate
from tests.pytorch_tree import runner
from tests.pytorch_tree.expectations import KINDS, Expectations, listed_files

TESTS = """
import socket
import unittest

import torch.distributed as dist
from torch.testing._internal.common_distributed import MultiProcContinousTest

class RendezvousTCPTest(unittest.TestCase):
    def test_dns_timeout(self):
        raise SystemExit("a test that names another host has run")

    def test_is_emulated_on_loopback(self):
        assert dist.is_nccl_available()
        assert [name for _, name in socket.if_nameindex() if name.startswith("e")] == []

    def test_wrong(self):
        assert dist.HashStore().num_keys() == 1
"""


def test_a_file_runs_where_it_is_and_an_unlisted_failure_fails_the_run(tmp_path, capfd):
    if not can_isolate():
        pytest.skip("cannot make a network namespace")
    file = tmp_path / "test/distributed/test_store.py"
    file.parent.mkdir(parents=True)
    file.write_text(TESTS)
    assert runner.main([str(tmp_path), file.name]) == 1
    last = capfd.readouterr().out.splitlines()[-1]
    assert re.fullmatch(
        r"FAILED  test_store.py  \d+ s  left out: 1, passed: 1, unexpected: 1", last
    )
    assert [path for path in tmp_path.rglob("*") if path.is_file()] == [file]


def test_a_folder_that_is_no_source_tree_is_named(tmp_path, capsys):
    with pytest.raises(SystemExit):
        runner.main([str(tmp_path)])
    assert f"{tmp_path} is not a PyTorch source tree" in capsys.readouterr().err


@pytest.mark.parametrize("file", listed_files())
def test_the_docs_give_each_files_counts_and_reasons(file):
    page = (Path(__file__).parents[2] / "docs/pytorch-tests.md").read_text()
    expected = Expectations.of(file)
    counts = (expected.counts.get(kind, 0) for kind in ("passed", *reversed(KINDS), "skipped"))
    assert f"| `{Path(file).name}` | {' | '.join(map(str, counts))} |" in page
    assert all(reason in page for reasons in expected.exceptions.values() for reason in reasons)
