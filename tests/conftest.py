import contextlib
import os
import signal
import textwrap

import pytest
from hypothesis import HealthCheck, settings

import dryrank
from dryrank.cli.main import main
from emulator.hosts.process.servers import pool as servers
from tests.real_workers import Workers

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

# Tests run pytest themselves, and what was meant for this session is not for those.
# pytest also words its reports differently where it sees that it is in CI.
for variable in ("PYTEST_ADDOPTS", "CI", "BUILD_NUMBER"):
    os.environ.pop(variable, None)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol():
    """pdb takes over Ctrl-C when it continues, and never gives it back."""
    handler = signal.getsignal(signal.SIGINT)
    try:
        return (yield)
    finally:
        signal.signal(signal.SIGINT, handler)


@pytest.fixture(params=["thread", "process"])
def isolation(request):
    return request.param


@pytest.fixture(scope="session")
def fork_servers():
    yield (pool := servers.Pool())
    pool.trim(keep=0)


@pytest.fixture(scope="module")
def warm(fork_servers):
    """All modules that ask for this share their interpreters."""
    with servers.using_pool(fork_servers), dryrank.keep_warm():
        yield


@pytest.fixture(scope="module")
def real_gloo():
    """Real ranks of a given number, started once for the module."""
    with contextlib.ExitStack() as stack:
        started = {}

        def workers(world):
            if world not in started:
                started[world] = stack.enter_context(contextlib.closing(Workers(world, timeout=30)))
            return started[world]

        yield workers


@pytest.fixture
def script(tmp_path, monkeypatch):
    """Writes a file into a fresh working folder."""
    monkeypatch.chdir(tmp_path)

    def write(source, name="train.py"):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(source).lstrip("\n"))
        return name

    return write


@pytest.fixture
def command(capsys):
    """Calls `dryrank` in this process, and gives its status, stdout and stderr."""

    def call(*argv):
        status = main([str(word) for word in argv])
        return status, *capsys.readouterr()

    return call
