"""Which libraries a script's ranks may share, having been imported once before the fork."""

import os
import sys

import pytest

import dryrank
from emulator.hosts.process.preload.shareable import first_unshareable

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


@pytest.mark.parametrize("source", ITS_OWN + THE_SAME)
def test_a_library_is_judged_by_what_its_import_does(site, source, monkeypatch):
    site(source)
    monkeypatch.setenv("SET_BY_A_LIBRARY", "0")
    for name in ("secrets", "random"):
        monkeypatch.setitem(sys.modules, name, __import__(name))
    try:
        culprit = first_unshareable(["json", "outer_library"], ["RANK"])
    finally:
        for name in ("inner_library", "outer_library"):
            sys.modules.pop(name, None)
    assert culprit == (1 if source in ITS_OWN else None)


def test_each_rank_draws_its_own_id_in_every_run(site, script, warm):
    site("from inner_library import ID")
    path = script("import outer_library; print(outer_library.ID)")
    assert len({rank.stdout for _ in range(2) for rank in dryrank.run(path, 4).ranks}) == 8
