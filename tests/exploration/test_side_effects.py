from pathlib import Path

import pytest
import torch.distributed as dist

import dryrank
from tests.exploration.programs import explore


@pytest.fixture(autouse=True)
def working_folder(tmp_path, monkeypatch):
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")


def resumes(rank, path):
    """A crash between the two writes counts a step twice."""
    step, total = Path(f"{path}.step"), Path(f"{path}.total")
    for number in range(int(step.read_text()) if step.exists() else 0, 1):
        total.write_text((total.read_text() if total.exists() else "") + "+")
        dist.barrier()
        step.write_text(str(number + 1))
    return total.read_text()


def sweep(path):
    options = {"sweep": True, "max_restarts": 1, "check": lambda run: run.values == ["+"]}
    return explore(resumes, 1, args=[path], **options)


def test_a_sweep_that_would_resume_from_the_plain_runs_checkpoint_is_refused():
    with pytest.raises(dryrank.InputError, match=r"it finds saved\.\w+ as the last run has left"):
        sweep("saved")


def test_so_is_one_whose_checkpoint_is_somewhere_else(tmp_path):
    with pytest.raises(dryrank.InputError, match="it finds a file or a global"):
        explore(lambda rank: resumes(rank, tmp_path / "saved"), 1, sweep=True)


def test_an_argument_can_name_the_folder_that_is_new_for_each_run():
    swept = sweep("$DRYRANK_SCRATCH/saved")
    assert [point.survived for point in swept.points] == [True] * 3 + [False] * 3
    assert dryrank.run(resumes, 1, "gloo", args=["$DRYRANK_SCRATCH/saved"]).values == ["+"]
    assert list(Path().iterdir()) == []


def test_a_program_that_trips_over_its_own_folder_is_not_said_to_crash():
    with pytest.raises(dryrank.InputError, match=r"(?s)it finds out as .*FileExistsError"):
        explore(lambda rank: Path("out").mkdir(), 1)


def test_a_schedule_is_not_blamed_for_what_earlier_runs_have_piled_up():
    calls = []

    def program(rank):
        calls.append(rank)
        dist.barrier()
        assert len(calls) <= 6

    with pytest.raises(dryrank.InputError, match="passed at first, and now fails"):
        explore(program, 2)
