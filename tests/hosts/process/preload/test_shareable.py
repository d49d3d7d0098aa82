"""Which libraries a script's ranks may share, having been imported once before the fork."""

import os
from importlib.machinery import SourceFileLoader
from pathlib import Path

import pytest

import dryrank
from emulator.hosts.process.preload import bytecode
from emulator.hosts.process.servers import pool
from emulator.hosts.process.servers.libraries import try_in_a_fork
from emulator.hosts.seams import open_seams
from emulator.model.job import Job, Script

ITS_OWN = [
    "import uuid; ID = uuid.uuid4()",
    "import uuid; ID = uuid.uuid1()",
    "from os import urandom as draw; ID = draw(4)",
    "import secrets; ID = secrets.token_hex()",
    "import random; ID = random.random()",
    "import random; ID = random.Random().random()",
    "import random; ID = random.SystemRandom().random()",
    "import tempfile; ID = tempfile.mktemp()",
    "import numpy; ID = numpy.random.rand()",
    "import numpy; GENERATOR = numpy.random.default_rng()",
    "import numpy; GENERATOR = numpy.random.RandomState()",
    "import torch; ID = torch.rand(1)",
    "import torch; ID = torch.initial_seed()",
    "import torch; ID = torch.Generator().seed()",
    "import os; ID = os.getpid()",
    "import torch; HAS_GPUS = torch.cuda.is_available()",
    "import os; ID = os.path.realpath('/proc/self')",
    "import pathlib; ID = pathlib.Path('/proc/self/stat').read_text().split()[0]",
    "import multiprocessing; ID = multiprocessing.current_process().pid",
    "import psutil; ID = psutil.Process().pid",
    "import inner_library",
    "import sys; IS_VERBOSE = '-v' in sys.argv",
    "import os; HOME = os.path.abspath('out')",
    "import os; os.environ['SET_BY_A_LIBRARY'] = '1'",
    "import atexit; atexit.register(int)",
    "import signal; signal.signal(signal.SIGUSR2, signal.SIG_DFL)",
    "LOG = open('log', 'w')",
]
THE_SAME = [
    "import uuid, secrets, tempfile; NAME = uuid.uuid5(uuid.NAMESPACE_DNS, 'a')",
    "import os\ndef later(): return os.getpid(), os.urandom(4)",
    "import torch, numpy; TABLE = torch.ones(2), numpy.random.default_rng(0).random()",
    "import sys; del sys.modules['secrets'], sys.modules['random']; import secrets",
]


@pytest.fixture
def site(script, monkeypatch):
    script("import uuid; ID = uuid.uuid4()", "site/inner_library.py")
    monkeypatch.syspath_prepend(os.path.abspath("site"))
    return lambda source: script(source, "site/outer_library.py")


def tried(*libraries):
    with open_seams():
        return try_in_a_fork(libraries, Job(Script("train.py"), 2, "process", gpus=2))


@pytest.mark.parametrize("source", ITS_OWN + THE_SAME)
def test_a_library_is_judged_by_what_its_import_does(site, source):
    site(source)
    shared = tried("json", "outer_library").libraries
    assert shared == (["json"] if source in ITS_OWN else ["json", "outer_library"])


@pytest.mark.parametrize(
    "source",
    [
        "open('state', 'w').close()",
        "import os; os.remove('state')",
        "import os; os.makedirs('logs/0')",
        "import os; os.system('touch made')",
        "import subprocess; subprocess.run(['touch', 'made'])",
        "import tempfile; tempfile.mkdtemp(dir='.')",
        "import atexit, os; atexit.register(os.remove, 'state')",
        "import time; time.sleep(1000)",
        "import torch; torch.save(0, 'state')",
        "import ctypes, os; os.environ.get('RANK') or ctypes.CDLL(None).unlink(b'state')",
    ],
)
def test_a_trial_changes_nothing_outside_its_process(site, source):
    site(source)
    Path("state").write_text("step 500")
    before = sorted(Path().rglob("*"))
    assert tried("json", "outer_library").libraries == ["json"]
    assert (sorted(Path().rglob("*")), Path("state").read_text()) == (before, "step 500")


@pytest.mark.parametrize(
    ("first", "is_shared"),
    [
        ("os.getpid()", True),
        ("os.environ.get('RANK')", False),
        ("if torch.cuda.is_available(): os.environ['TORCH_SETTING'] = '1'", False),
    ],
)
def test_torchs_parts_wait_for_a_library_that_may_configure_them(site, first, is_shared):
    site(f"import os, torch\n{first}\nimport torch.utils.show_pickle")
    assert ("torch.utils.show_pickle" in tried("outer_library").torch_modules) == is_shared


def test_a_warm_server_with_libraries_is_for_one_environment(monkeypatch):
    monkeypatch.setattr(pool, "ServerProcess", lambda variables: object())
    servers = pool.Pool()
    plain, first = servers.get((), ()), servers.get((), ("library",))
    monkeypatch.setenv("PYTEST_CURRENT_TEST", "another")
    assert servers.get((), ("library",)) is first is not plain
    monkeypatch.setenv("LIBRARY_MODE", "other")
    assert servers.get((), ("library",)) is not first
    assert servers.get((), ()) is plain


def test_each_rank_draws_its_own_id_in_every_run(site, script, warm):
    site("from inner_library import ID")
    path = script("import outer_library; print(outer_library.ID)")
    assert len({rank.stdout for _ in range(2) for rank in dryrank.run(path, 4).ranks}) == 8


def printed(path):
    result = dryrank.run(path, 2, hash_seeds=1)
    assert result.outcome == "ok"
    return [rank.stdout.strip() for rank in result.ranks]


def test_ranks_share_the_parts_of_torch_and_the_code_of_a_library_that_each_imports(site, script):
    site("""
        import os, sys
        HAS_TORCHS_PART, PID = "torch.utils.collect_env" in sys.modules, os.getpid()
        import torch.utils.collect_env
    """)
    path = script("""
        import os, outer_library as it
        from torch.testing._internal.common_cuda import TEST_CUDA
        assert TEST_CUDA
        has_code = it.__loader__.get_code(it.__name__) is it.__loader__.get_code(it.__name__)
        print(it.HAS_TORCHS_PART, it.PID == os.getpid(), has_code)
    """)
    assert printed(path) == ["True True True"] * 2


def test_libraries_run_in_the_scripts_order_whatever_an_earlier_script_imported(site, script, warm):
    script("CHOICE = {}", "site/registry.py")
    script(
        "import registry, torch; registry.CHOICE[0] = 'later'; T = torch.ones(1)", "site/later.py"
    )
    site("""
        import atexit, registry, torch
        atexit.register(int)
        registry.CHOICE[0] = "outer"
        torch.set_default_dtype(torch.float64)
    """)
    show = "import later, registry; print(later.T.dtype, registry.CHOICE[0])"
    assert printed(script(show)) == ["torch.float32 later"] * 2
    assert printed(script(f"import outer_library; {show}")) == ["torch.float64 later"] * 2


def test_kept_code_gives_way_to_an_edited_file(site, script, monkeypatch):
    monkeypatch.setattr(bytecode, "_kept", {})
    monkeypatch.setattr(SourceFileLoader, "get_code", SourceFileLoader.get_code)
    loader = SourceFileLoader("outer_library", os.path.abspath(site("VALUE = 1")))
    bytecode.keep({loader.name: loader.path})
    assert loader.get_code(loader.name) is loader.get_code(loader.name)
    site("VALUE = 22")
    assert 22 in loader.get_code(loader.name).co_consts
