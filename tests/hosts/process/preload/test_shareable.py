"""Which libraries a script's ranks may share, having been imported once before the fork."""

import os
import sys
import time

import pytest
import torch

import dryrank
from emulator.hosts.process.preload.shareable import survey
from emulator.hosts.process.preload.torch_imports import file_of_module
from emulator.runtime.patches import Patches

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
    "import os; ID = os.path.realpath('/proc/self')",
    "import pathlib; ID = pathlib.Path('/proc/self/stat').read_text().split()[0]",
    "import multiprocessing; ID = multiprocessing.current_process().pid",
    "import psutil; ID = psutil.Process().pid",
    "import inner_library",
    "import sys; IS_VERBOSE = '-v' in sys.argv",
    "import os; HOME = os.path.abspath('out')",
    "import atexit; atexit.register(int)",
    "import signal; signal.signal(signal.SIGUSR2, signal.SIG_DFL)",
    "LOG = open('log', 'w')",
    "import torch; HAS_GPUS = torch.cuda.is_available()",
    "import torch; DEVICE = torch.accelerator.current_accelerator()",
    "import time; time.sleep = lambda seconds: None",
]
THE_SAME = [
    "import uuid, secrets, tempfile; NAME = uuid.uuid5(uuid.NAMESPACE_DNS, 'a')",
    "import os\ndef later(): return os.getpid(), os.urandom(4)",
    "import torch, numpy; TABLE = torch.ones(2), numpy.random.default_rng(0).random()",
    "import sys; del sys.modules['secrets'], sys.modules['random']; import secrets",
]
# What follows one of these may depend on it.
ENDS_SHARING = [
    "import os; os.environ['SET_BY_A_LIBRARY'] = '1'",
    "import os; IS_FIRST = os.environ.get('RANK') == '0'",
    "import sys; sys.path.append('vendor')",
    "raise ImportError",
]


@pytest.fixture
def site(script, monkeypatch):
    """Returns a function that writes libraries, each given by its name and its source."""

    def write(**sources):
        for name, source in sources.items():
            script(source, f"site/{name.replace('__', '/')}.py".replace("/init.", "/__init__."))

    write(inner_library="import uuid; ID = uuid.uuid4()", plain_library="")
    monkeypatch.syspath_prepend(folder := os.path.abspath("site"))
    monkeypatch.setenv("SET_BY_A_LIBRARY", "0")
    for name in ("secrets", "random"):
        monkeypatch.setitem(sys.modules, name, __import__(name))
    yield write
    for name in list(sys.modules):
        if file_of_module(name).startswith(folder):
            del sys.modules[name]


def shareable(*imports):
    with Patches() as seams:
        seams.set(time, "sleep", time.sleep)
        found = survey(imports, ["RANK"], seams)
    names = [name for name in found.shareable if "library" in name]
    return names, found.is_clean


@pytest.mark.parametrize("source", ITS_OWN + THE_SAME + ENDS_SHARING)
def test_a_library_is_judged_by_what_its_import_does(site, source):
    site(outer_library=source)
    expected = ["outer_library"] * (source in THE_SAME)
    expected += ["plain_library"] * (source not in ENDS_SHARING)
    assert shareable("json", "outer_library", "plain_library") == (expected, source in THE_SAME)


def test_a_variable_that_a_module_of_torchs_sets_does_not_end_sharing(site, monkeypatch):
    site(torch_parts__setter="import os; os.environ['SET_BY_A_LIBRARY'] = '1'")
    monkeypatch.setattr(torch, "__path__", [*torch.__path__, os.path.abspath("site/torch_parts")])
    monkeypatch.setattr(torch, "setter", None, raising=False)
    assert shareable("torch.setter", "plain_library") == (["plain_library"], True)


@pytest.mark.parametrize(
    "source",
    [
        "import inner_library",
        "import importlib; importlib.import_module('inner_library')",
        "from . import drawn",
        "from .drawn import ID",
        "from library import Lazy",
    ],
)
def test_a_module_is_not_shared_if_it_imports_one_that_is_not(site, source):
    site(
        library__init="""
            def __getattr__(name):
                if name != "Lazy":
                    raise AttributeError(name)
                global Lazy
                from library.drawn import Lazy
                return Lazy
        """,
        library__drawn="import plain_library; from inner_library import ID\nclass Lazy: pass",
        library__user=source,
        library__other="from . import plain",
        library__plain="",
    )
    names, _ = shareable("library:Lazy", "library.user", "library:other")
    assert names == ["library", "plain_library", "library.other", "library.plain"]


def test_ranks_share_what_is_safe_and_import_the_rest_themselves(site, script, warm):
    site(
        heavy_library="import os; PARENT = os.getppid()",
        gpu_library="import torch; GPUS = torch.cuda.device_count()",
        cpu_library="import json; json.IS_PATCHED_FOR_THE_CPU = True",
        late_library="from json import dumps",
        outer_library="""
            import json, heavy_library
            from inner_library import ID
            from gpu_library import GPUS
            if not GPUS:
                import cpu_library
            json.dumps = repr
            import late_library
        """,
    )
    path = script("""
        import json, os, heavy_library, outer_library as outer
        assert heavy_library.PARENT != os.getppid()
        assert outer.GPUS == 4 and not hasattr(json, "IS_PATCHED_FOR_THE_CPU")
        assert outer.late_library.dumps is repr
        print(outer.ID)
    """)
    results = [dryrank.run(path, 4) for _ in range(2)]
    assert [result.outcome for result in results] == ["ok", "ok"], str(results[0])
    assert len({rank.stdout for result in results for rank in result.ranks}) == 8
