"""Where ranks cannot be forked, interpreters are put back as they were and used again."""

import csv
import importlib
import json
import locale
import logging
import mimetypes
import os
import resource
import signal
import subprocess
import sys
import threading
import time
import warnings
from unittest import mock

import psutil
import pytest
import torch
import torch.distributed as dist

import dryrank
from emulator.hosts.process.servers.settings import Setting, restore_settings
from tests.hosts.process.servers import callers_module as theirs

SEEN = []
IGNORED = ("ignore", None, BytesWarning, None, 0)


@pytest.fixture(scope="module", autouse=True)
def _without_fork():
    before = psutil.Process().children(recursive=True)
    with pytest.MonkeyPatch.context() as patch, dryrank.keep_warm():
        patch.setenv("DRYRANK_FORK", "0")
        yield
    assert psutil.Process().children(recursive=True) == before


def values(program, world=2, backend="gloo", **options):
    result = dryrank.run(program, world, backend, **options)
    assert result.outcome == "ok", str(result)
    return result.values


def state():
    return (
        list(SEEN),
        os.environ.get("CHOSEN"),
        os.getcwd(),
        json.dumps.__name__,
        hasattr(torch.nn.Module, "marked"),
        len(torch.nn.modules.module._global_forward_hooks),
        (torch.get_default_dtype(), torch.is_grad_enabled()),
        (torch.are_deterministic_algorithms_enabled(), torch.get_float32_matmul_precision()),
        repr(torch.tensor(0.123456)),
        (signal.getsignal(signal.SIGUSR1), sys.getrecursionlimit(), len(sys.path)),
        (logging.getLogger().level, warnings.filters.count(IGNORED)),
        (torch.backends.cudnn.allow_tf32, torch.backends.cuda.matmul.allow_tf32),
        (torch.autograd.is_multithreading_enabled(), (torch.tensor(1e-40) * 1).item()),
        (resource.getrlimit(resource.RLIMIT_NOFILE), locale.setlocale(locale.LC_ALL)),
        (time.localtime(0).tm_hour, csv.field_size_limit()),
        (sys.getswitchinterval(), sys.get_int_max_str_digits()),
        dist.new_group().group_name,
        torch.rand(1).item(),
    )


def changes_everything(rank):
    found = state()
    SEEN.append(rank)
    os.environ["CHOSEN"] = "yes"
    os.chdir("/")
    json.dumps = lambda it: ""
    torch.nn.Module.marked = True
    torch.nn.modules.module.register_module_forward_hook(print)
    torch.set_default_dtype(torch.float64)
    torch.set_grad_enabled(False)
    torch.set_deterministic_debug_mode("error")
    torch.set_float32_matmul_precision("high")
    torch.set_printoptions(precision=1)
    signal.signal(signal.SIGUSR1, print)
    sys.setrecursionlimit(4321)
    torch.backends.cudnn.allow_tf32 = False
    torch.autograd.set_multithreading_enabled(False)
    torch.set_flush_denormal(True)
    resource.setrlimit(resource.RLIMIT_NOFILE, (500, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
    locale.setlocale(locale.LC_ALL, "C")
    os.environ["TZ"] = "ABC7"
    time.tzset()
    csv.field_size_limit(10)
    sys.setswitchinterval(0.1)
    sys.set_int_max_str_digits(0)
    sys.path.append("more")
    logging.getLogger().setLevel(1)
    warnings.simplefilter("ignore", BytesWarning)
    return os.getpid(), found


def pid_of(rank):
    return os.getpid()


def test_the_next_run_has_the_same_interpreters_and_none_of_the_changes():
    fresh = values(changes_everything)  # which may need a native library that was not there
    first, second = values(changes_everything), values(changes_everything)
    assert first == second
    assert [found for _, found in first] == [found for _, found in fresh]
    assert [found[:2] for _, found in first] == [([], None)] * 2


@pytest.mark.parametrize("backend", ["gloo", "nccl"])
def test_a_run_in_used_interpreters_is_that_of_forks(backend, monkeypatch):
    def program(rank):
        total = torch.rand(2, device="cpu" if backend == "gloo" else rank)
        dist.all_reduce(total)
        print(total)
        return os.getpid()

    results = [dryrank.run(program, 2, backend) for _ in range(2)]
    monkeypatch.setenv("DRYRANK_FORK", "1")
    results.append(dryrank.run(program, 2, backend))
    assert results[0].values == results[1].values
    assert len({(it.outcome, it.digest, it.ranks[1].stdout) for it in results}) == 1


def test_a_script_is_read_anew_and_a_failure_keeps_the_interpreter(script):
    source = "import os, helper; print(os.getpid(), helper.VALUE); raise ValueError"
    printed = []
    for value in (1, 22):
        script(f"VALUE = {value}", "helper.py")
        printed.append(dryrank.run(script(source), 1).ranks[0].stdout.split())
    assert printed == [[printed[0][0], "1"], [printed[0][0], "22"]]


def test_the_callers_mocks_reach_the_ranks_and_end_with_the_run():
    def program(rank):
        return json.dumps(1), logging.root.getEffectiveLevel()

    real = values(program)
    with (
        mock.patch.object(json, "dumps", return_value="mocked"),
        mock.patch("logging.root.getEffectiveLevel", return_value=-1),
    ):
        assert values(program) == [("mocked", -1)] * 2
    assert values(program) == real
    with mock.patch("json.dumps", (it for it in ())), pytest.raises(dryrank.InputError) as raised:
        values(program)
    assert "the mock of `dumps` cannot be sent" in str(raised.value)


def test_the_ranks_have_the_callers_module_state(monkeypatch, request):
    def program(rank, upload):
        theirs.upload()
        upload.assert_called_once()
        client = theirs.CLIENT
        changed = theirs.OUT, theirs.SETTINGS, client.put(), client.is_dry, client.retries
        return *changed, theirs.MODEL.bias.item(), mimetypes.types_map[".x"], theirs.uses_the_rest()

    request.addfinalizer(lambda: setattr(theirs, "OUT", "real"))
    theirs.OUT = "assigned"
    monkeypatch.setitem(theirs.SETTINGS, "layers", [3])
    monkeypatch.setitem(mimetypes.types_map, ".x", "of a library")
    monkeypatch.setattr(theirs.CLIENT, "mode", theirs.Mode.DRY)
    monkeypatch.setattr(theirs.Client, "retries", 0)
    with (
        mock.patch.dict(theirs.SETTINGS, bucket="fake"),
        mock.patch.object(theirs.CLIENT, "put", return_value="fake"),
        mock.patch.object(theirs, "upload") as upload,
    ):
        (seen,) = values(program, 1, args=(upload,))
    settings, bias = {"bucket": "fake", "layers": [3]}, theirs.MODEL.bias.item()
    assert seen == ("assigned", settings, "fake", True, 0, bias, "of a library", (1, True, {}))


def test_a_module_that_only_holds_what_the_function_uses_is_not_imported(
    script, tmp_path, monkeypatch
):
    script(
        "from emulator.model.job import Function\nfrom fractions import Fraction", "bystander.py"
    )
    monkeypatch.syspath_prepend(tmp_path)
    held = importlib.import_module("bystander")
    try:
        args = held.Function, held.Fraction
        assert values(lambda rank, *_: "bystander" in sys.modules, 1, args=args) == [False]
    finally:
        del sys.modules["bystander"]


HOLDER = """
    import struct, tempfile, torch
    DATA, LOG = tempfile.NamedTemporaryFile(dir="."), open("log.txt", "w")
    HEADER, BUCKET, MODEL = struct.Struct("B"), torch.zeros(2), torch.nn.Linear(1, 1)
    GRADIENT = BUCKET[:1]
    MODEL.bias.register_hook(lambda gradient: gradient * 7)

    def work(rank):
        GRADIENT.add_(1)
        MODEL(torch.ones(1)).backward()
        return HEADER.pack(1), BUCKET.tolist(), MODEL.bias.item(), MODEL.bias.grad.item()
"""


def test_a_modules_files_views_and_hooks_survive_its_import_in_a_rank(
    script, tmp_path, monkeypatch
):
    script(HOLDER, "holder.py")
    monkeypatch.syspath_prepend(tmp_path)
    holder = importlib.import_module("holder")
    try:
        holder.BUCKET += 2
        print("kept", file=holder.LOG, flush=True)
        for _ in range(2):
            assert values(holder.work, 1) == [(b"\1", [3, 2], holder.MODEL.bias.item(), 7)]
        assert os.path.exists(holder.DATA.name)
        assert (tmp_path / "log.txt").read_text() == "kept\n"
    finally:
        del sys.modules["holder"]
        holder.LOG.close()


VIEWS = """
    import torch
    WEIGHTS, BUCKET = torch.zeros(2), torch.arange(2.0)
    FLAT, SHARD = WEIGHTS.view(2), BUCKET[:1]

    def read(rank):
        return [tensor.tolist() for tensor in (WEIGHTS, FLAT, BUCKET, SHARD)]

    class Loader:
        opener = open
"""


def test_a_view_that_the_caller_has_replaced_or_moved_changes_no_other_tensor(
    script, tmp_path, monkeypatch
):
    script(VIEWS, "views.py")
    monkeypatch.syspath_prepend(tmp_path)
    views = importlib.import_module("views")
    try:
        views.WEIGHTS, views.SHARD = torch.ones(2), views.BUCKET[1:]
        assert values(views.read, 1) == [views.read(0)]
        assert values(lambda rank: views.Loader().opener(os.devnull).close(), 1) == [None]
    finally:
        del sys.modules["views"]


def test_what_stays_with_the_caller_is_refused_by_name_where_it_is_used():
    result = dryrank.run(lambda rank: theirs.DATABASE.execute("select 1"), 1)
    assert result.outcome == "undecided"
    assert "callers_module.DATABASE`" in str(result)


def test_a_setting_that_does_not_take_its_old_value_is_not_restored():
    limits = [5]
    assert not restore_settings([Setting(lambda: min(limits), limits.append)], [9])
    assert restore_settings([Setting(lambda: limits[-1], limits.append)], [7])


def leaves_something(rank):
    if rank == 0:
        threading.Thread(target=threading.Event().wait, daemon=True).start()
        return os.getpid(), None
    return os.getpid(), int(subprocess.getoutput("sleep 60 > /dev/null 2>&1 & echo $!"))


def test_an_interpreter_that_cannot_be_restored_is_replaced():
    (first, _), (second, child) = values(leaves_something)
    assert not {first, second} & set(values(pid_of))
    assert not psutil.pid_exists(child) or psutil.Process(child).status() == psutil.STATUS_ZOMBIE
