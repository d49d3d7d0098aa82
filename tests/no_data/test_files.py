"""A run without data sees its own changes to files, and leaves none."""

import functools
import glob
import io
import os
import pickle
import random
import shutil
import sqlite3
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed import checkpoint

from emulator.runtime.files.overlay import seam, tree
from tests import running
from tests.running import error_of, verdict


def run(program, world=1, **options):
    return running.run(program, world, **{"data": False, "isolation": "process"} | options)


def values(program, world=1, **options):
    result = run(program, world, **options)
    assert (result.outcome, result.findings) == ("ok", []), str(result)
    return result.values


def fill(folder):
    for name in ("a/a/a", "a/b", "b", "c/c"):
        (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(name)
    (folder / "c/a").symlink_to("../a")
    (folder / "c/b").symlink_to(folder / "b")
    return folder


def contents(folder, with_times=True):
    found = {}
    for parent, folders, files in os.walk(folder):
        for path in (Path(parent, name) for name in folders + files):
            held = os.readlink(path) if path.is_symlink() else path.is_file() and path.read_text()
            status = path.lstat()
            found[str(path)] = held, status.st_mode, with_times and status.st_mtime_ns
    return found


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    before = contents(fill(tmp_path))
    yield tmp_path
    assert contents(tmp_path) == before


def write(mode):
    def call(path):
        with open(path, mode) as file:
            return file.write("new"), file.name

    return call


def of_os(name):
    return functools.wraps(getattr(os, name))(lambda *paths: getattr(os, name)(*paths))


CALLS = [
    *map(write, ("w", "a", "x", "r+")),
    *(os.makedirs, shutil.rmtree, os.path.realpath, os.path.islink, os.path.isdir, os.path.exists),
    *map(of_os, ("remove", "mkdir", "rmdir", "readlink")),
    lambda path: Path(path).read_text(),
    lambda path: Path(path).touch(),
    lambda path: os.truncate(path, 1),
    lambda path: os.chmod(path, 0o750),
    lambda path: sorted(os.listdir(path)),
    lambda path: sorted((it.path, it.is_dir(), it.is_symlink()) for it in os.scandir(path)),
]
CALLS_ON_TWO = [*map(of_os, ("rename", "replace", "symlink")), shutil.copy, shutil.move]


def change_at_random(rank, seed):
    draw, here, answers = random.Random(seed), os.getcwd(), []

    def path():
        name = "/".join(draw.choices("abcd", k=draw.choice([1, 1, 2, 2, 3])))
        return draw.choice([name, name, f"{here}/{name}", f"c/../{name}", f"{name}/"])

    for _ in range(40):
        call = draw.choice(CALLS + CALLS_ON_TWO)
        paths = [path() for _ in range(1 + (call in CALLS_ON_TWO))]
        try:
            answers.append((call.__name__, paths, call(*paths)))
        except shutil.Error:  # it lists its causes in the folder's order
            answers.append((call.__name__, paths))
        except OSError as error:
            answers.append((call.__name__, paths, str(error)))
    return answers, contents(here, with_times=False)


@pytest.mark.parametrize(
    "seed", [*range(12), *(pytest.param(it, marks=pytest.mark.slow) for it in range(12, 400))]
)
def test_random_calls_answer_as_on_the_real_file_system(tmp_path, monkeypatch, seed):
    before = contents(folder := fill(tmp_path / "work"))
    monkeypatch.chdir(folder)
    ((answers, seen),) = values(change_at_random, args=[seed])
    assert contents(folder) == before
    real_answers, real = change_at_random(0, seed)
    assert answers == real_answers
    assert seen == real


def test_ranks_save_rotate_and_load_checkpoints_that_are_then_gone(folder):
    def program(rank):
        state = {"weight": torch.ones(1 << 34), "step": torch.tensor(7)}
        checkpoint.save(state, checkpoint_id=folder / "new")
        if rank == 0:
            torch.save(state, folder / "new/whole.pt")
            shutil.rmtree("a")
            os.symlink("new", "latest")
            os.replace("latest", "c/a")
        dist.barrier()
        checkpoint.load(sharded := state | {"step": torch.tensor(0)}, checkpoint_id="new")
        whole = torch.load("new/whole.pt")
        room = sum(map(os.path.getsize, glob.glob("new/*")))
        return whole["weight"].shape, int(whole["step"] + sharded["step"]), room < 1 << 20

    result = run(program, 2, isolation="thread")
    assert result.values == [((1 << 34,), 14, True)] * 2, str(result)
    assert "Left as they were: a, c/a, latest, and " in result.notices[0]


class LazyTensor:
    is_meta = True  # until it is loaded

    def __init__(self, *rebuilt):
        self.rebuilt = rebuilt

    @classmethod
    def __torch_function__(cls, func, types, args, kwargs=None):
        return func(torch._utils._rebuild_tensor_v2(*args[0].rebuilt))


class LazyUnpickler(pickle.Unpickler):
    def find_class(self, module, name):
        return LazyTensor if name == "_rebuild_tensor_v2" else super().find_class(module, name)


def test_a_lazy_unpickler_loads_what_was_made_up():
    def program(rank):
        saved = pickle.dumps([weight := torch.ones(1 << 30), weight.sum()])
        return [(it.numel(), it.is_meta) for it in LazyUnpickler(io.BytesIO(saved)).load()]

    assert values(program) == [[(1 << 30, False), (1, False)]]


def test_only_the_shapes_of_a_real_checkpoint_are_read(tmp_path):
    torch.save({"weight": torch.zeros(1 << 22), "step": torch.tensor(3)}, tmp_path / "real.pt")

    def program(rank):
        state = torch.load(tmp_path / "real.pt")
        return int(state["step"]), bool(state["weight"].sum() == 0)

    result = run(program)
    assert (result.values, result.findings[0].code) == ([(3, False)], "not-checked")


@pytest.mark.parametrize(("to", "device"), [(None, "cuda:1"), ("cpu", "cpu"), ("cuda:0", "cuda:0")])
def test_a_checkpoint_is_loaded_to_where_the_program_maps_it(folder, to, device):
    def program(rank):
        torch.save(torch.ones(1 << 30, device="cuda:1"), "weights.pt")
        return str(torch.load("weights.pt", map_location=to).device)

    assert values(program, gpus=2) == [device]


def test_a_restart_finds_the_files_of_the_attempt_before(folder):
    def program(rank):
        assert os.path.exists("saved") or Path("saved").touch()

    result = run(program, max_restarts=1)
    assert (result.outcome, result.restarts) == ("ok", 1)


def test_a_module_a_database_a_store_and_a_temporary_file_work(folder):
    def program(rank):
        (folder / "made").mkdir()
        (folder / "made/written.py").write_text("ANSWER = 42")
        sys.path.insert(0, str(folder / "made"))
        sqlite3.connect(folder / "made/runs.db").execute("create table runs(loss)")
        dist.FileStore(str(folder / "made/store"), 1).set("key", "value")
        with tempfile.NamedTemporaryFile() as file:
            return __import__("written").ANSWER, os.path.exists(file.name), os.getcwd()

    assert values(program) == [(42, True, str(folder))]


def test_a_large_original_is_never_copied(folder, monkeypatch):
    monkeypatch.setattr(tree, "_MOST_COPIED", 0)

    def program(rank):
        shutil.copytree("a", "backup")
        os.link("b", "same")
        return (
            Path("backup/b").read_text(),
            os.path.samefile("backup/b", "a/b"),
            Path("same").read_text(),
        )

    assert values(program) == [("a/b", True, "b")]
    assert run(lambda rank: write("a")("b")).outcome == "undecided"


def test_a_folder_with_very_many_files_is_unfolded_on_demand(folder, monkeypatch):
    monkeypatch.setattr(tree, "_MOST_STUBS", 2)

    def program(rank):
        write("w")("c/new"), write("a")("c/c")
        return sorted(os.listdir("c")), Path("c/c").read_text(), Path("c/a/b").read_text()

    assert values(program) == [(["a", "b", "c", "new"], "c/cnew", "a/b")]
    assert run(lambda rank: os.remove("c/c")).outcome == "undecided"


def test_a_run_that_fills_the_disk_is_stopped(folder, monkeypatch):
    free = iter([100, 100, 40])
    monkeypatch.setattr(tree.Tree, "_free_space", lambda self: next(free))
    result = run(lambda rank: [write("w")(name) for name in "xy"])
    assert result.outcome == "undecided"
    assert "half of the disk" in result.findings[0].message


@pytest.mark.parametrize("is_enforced", [True, False])
@pytest.mark.parametrize("line", ["rm -r {}/a", "echo > b", "mv a/b a/c", "touch {}/made"])
def test_a_command_changes_nothing_and_its_failure_is_undecided(
    folder, monkeypatch, line, is_enforced
):
    if not is_enforced:
        monkeypatch.setattr(seam, "confine_to", lambda folders: False)
    result = run(lambda rank: subprocess.run(line.format(folder), shell=True, check=True))
    assert verdict(result) == ("undecided", "read-only-files", [])


def test_a_hang_after_a_denied_command_is_undecided(folder):
    def program(rank):
        if rank or os.system(f"cp b {folder}/copy") == 0:
            dist.barrier()

    assert verdict(run(program, 2)) == ("undecided", "read-only-files", [])


def test_a_command_starts_in_a_folder_that_the_run_has_made(folder):
    def program(rank):
        (folder / "made").mkdir()
        subprocess.run(["touch", "new"], cwd=folder / "made", check=True)
        return os.listdir("made")

    assert values(program) == [["new"]]


def test_a_file_that_the_caller_has_open_is_not_written(folder):
    with open("b", "a") as log:
        assert values(lambda rank: print("!", file=log, flush=True) or Path("b").read_text()) == [
            "b!\n"
        ]


def test_a_copy_of_a_file_keeps_the_hole_at_its_end(folder):
    def program(rank):
        write("w")("saved"), os.truncate("saved", 1 << 30)
        status = os.stat(shutil.copy("saved", "best"))
        return status.st_size, status.st_blocks < 100, os.pread(os.open("best", 0), 4, 0)

    assert values(program) == [(1 << 30, True, b"new\0")]


def test_safetensors_have_only_a_header(folder):
    files = pytest.importorskip("safetensors.torch")

    def program(rank):
        files.save_file({"large": torch.ones(1 << 32), "small": torch.ones(2)}, folder / "m")
        loaded = files.load_file(folder / "m", device="cuda:0")
        return {name: (*it.shape, it.is_cuda) for name, it in loaded.items()}

    assert values(program, gpus=1) == [{"large": (1 << 32, True), "small": (2, True)}]


@pytest.mark.parametrize("is_enforced", [True, False])
@pytest.mark.parametrize("change", [os.remove, functools.partial(io.FileIO, mode="w")])
def test_a_function_that_no_patch_reaches_changes_nothing(folder, monkeypatch, change, is_enforced):
    if not is_enforced:
        monkeypatch.setattr(seam, "confine_to", lambda folders: False)
    assert verdict(run(lambda rank: change("a/b"))) == ("undecided", "read-only-files", [])


def test_a_missing_file_is_still_the_programs_fault(folder):
    def program(rank):
        write("w")("log")
        assert "'c/none'" in error_of(os.rename, "c/none", "d")
        Path("none").read_text()

    result = run(program)
    assert verdict(result) == ("crash", "exception", [0])
    assert result.ranks[0].error.type == "FileNotFoundError"


def test_a_script_that_spawns_its_ranks_is_protected(script, tmp_path):
    source = """
        import os, torch, torch.distributed as dist, torch.multiprocessing as mp

        def main(rank):
            store = "file://" + os.path.abspath("store")
            dist.init_process_group("gloo", store, rank=rank, world_size=2)
            dist.all_reduce(torch.ones(1 << 36))
            os.rename(f"made{rank}", f"moved{rank}")

        if __name__ == "__main__":
            os.remove("old"), os.mkdir("made0"), os.mkdir("made1")
            mp.spawn(main, nprocs=2)
    """
    (tmp_path / "old").touch()
    result = running.run(script(source), data=False)
    assert (result.outcome, sorted(os.listdir())) == ("ok", ["old", "train.py"]), str(result)


def test_a_command_and_hardware_mode_are_refused(command, script):
    status, _, error = command("exec", "--no-data", "--", "touch", "made")
    assert status == 2
    assert "dryrank run --no-data" in error
    status, _, error = command("run", "--no-data", "--hardware", script("open('made', 'w')"))
    assert status == 3
    assert "cannot run a program without data" in error
    assert not os.path.exists("made")
