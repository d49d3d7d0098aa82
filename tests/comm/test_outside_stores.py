"""The stores of real processes, such as a launcher's."""

import subprocess
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from emulator.backends import stores
from emulator.backends.stores import StoreKind
from emulator.comm.protocol import CloseStore, OpenStore, StoreCall
from emulator.comm.stores.outside import OutsideStores
from emulator.model.source import CallSite
from emulator.model.units import HOUR, MILLISECOND

THIS = psutil.Process()


@pytest.fixture
def served():
    yield (outside := OutsideStores())
    outside.shut_down()


def tcp(port=1, timeout=HOUR, **options):
    return OpenStore(StoreKind.TCP, CallSite(), timeout, "host", port, **options)


def call(served, handle, verb, *values, timeout=HOUR):
    return served.serve(THIS, StoreCall(handle, verb, ("key",), values, CallSite(), timeout))


def test_a_client_waits_for_its_server_and_for_its_key(served):
    with ThreadPoolExecutor() as pool:
        worker = tcp(world_size=2, wait_for_clients=True)
        read = pool.submit(lambda: call(served, served.serve(THIS, worker)[0], "get"))
        call(served, served.serve(THIS, worker._replace(is_server=True))[0], "set", b"value")
        assert read.result() == [b"value"]


def test_waits_run_out_with_torchs_errors(served):
    assert served.serve(THIS, tcp(timeout=MILLISECOND)) == stores.no_server("host", 1, MILLISECOND)
    handle, _ = served.serve(THIS, tcp(is_server=True))
    error = call(served, handle, "wait", timeout=MILLISECOND)
    assert error == stores.timed_out(StoreKind.TCP, "wait", ["key"], MILLISECOND)


def test_a_port_is_taken_until_its_server_closes(served):
    handle, _ = served.serve(THIS, tcp(is_server=True))
    assert served.serve(THIS, tcp(is_server=True)) == stores.port_taken(1, uses_libuv=True)
    served.serve(THIS, CloseStore(handle))
    assert served.serve(THIS, tcp(is_server=True))[1] == 1


def test_a_server_goes_with_its_process(served):
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as owner:
        served.serve(psutil.Process(owner.pid), tcp(is_server=True))
        client, _ = served.serve(THIS, tcp())
        assert call(served, client, "add", 2) == 2
    assert call(served, client, "add", 2) == stores.SERVER_GONE


def test_a_file_keeps_its_keys_after_it_is_closed(served, tmp_path):
    (path := tmp_path / "store").touch()
    request = OpenStore(StoreKind.FILE, CallSite(), 0, str(path), world_size=-1)
    call(served, handle := served.serve(THIS, request)[0], "set", b"value")
    served.serve(THIS, CloseStore(handle))
    assert call(served, served.serve(THIS, request)[0], "get") == [b"value"]
    path.unlink()
    assert served.files() == {}
