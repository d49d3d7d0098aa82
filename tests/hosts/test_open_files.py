"""Files that the caller has open while its ranks are forked."""

import gc

import pytest

import dryrank
from emulator.hosts import open_files


@pytest.mark.parametrize("flush", [False, True])
@pytest.mark.parametrize("mode", ["w", "a", "w+"])
def test_what_the_caller_and_its_ranks_write_is_there_once(tmp_path, mode, flush):
    for _ in range(2):  # the second has the same descriptor
        (path := tmp_path / "log").write_text("")
        with path.open(mode) as log:
            log.write("head\n")
            dryrank.run(lambda rank: print(rank, file=log, flush=flush), 2)
            log.write("tail\n")
        assert path.read_text().split() == ["head", "0", "1", "tail"]


def test_objects_are_searched_only_after_a_file_was_opened(monkeypatch):
    dryrank.run(bool, 1)
    monkeypatch.delattr(gc, "get_objects")
    open_files.find()
