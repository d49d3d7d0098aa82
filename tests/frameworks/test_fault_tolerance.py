"""Libraries for fault tolerance, unchanged, against real torchrun.

Their servers listen on every address, so each command gets a network namespace with only loopback.
"""

import importlib.util
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

PROGRAMS = Path(__file__).with_name("programs")
UNSHARE = ["unshare", "--map-root-user", "--net", "--uts"]
SET_UP = ["sh", "-c", 'hostname localhost && ip link set lo up && exec "$@"', "sh"]
VARIABLES = {"GLOO_SOCKET_IFNAME": "lo", "TORCHFT_USE_OTEL": "false", "no_proxy": "*"}


def isolated(*words, check=False):
    command = [*UNSHARE, *SET_UP, *map(str, words)]
    return subprocess.run(command, env=os.environ | VARIABLES, timeout=900, check=check)


def program_of(package, name):
    if importlib.util.find_spec(package) is None:
        pytest.skip(f"{package} is not installed")
    try:
        isolated("true", check=True)
    except (OSError, subprocess.CalledProcessError):
        pytest.skip("cannot make a network namespace")
    return PROGRAMS / name


def records(folder):
    return [json.loads(path.read_text()) for path in sorted(folder.glob("rank*.json"))]


def real(program, folder, *args):
    (folder := folder / "real").mkdir()
    launcher = "-m torch.distributed.run --standalone --local-addr=127.0.0.1 --nproc-per-node=2"
    isolated(sys.executable, *launcher.split(), program, folder, *args, check=True)
    return records(folder)


def emulated(program, folder, *options):
    """Returns the codes of the findings of a run that is ok, and the ranks' records."""
    file = folder / "result.json"
    isolated(sys.executable, "-m", "dryrank", "run", "--json", file, *options, program, folder)
    result = json.loads(file.read_text())
    assert result["outcome"] == "ok", result["findings"]
    return [finding["code"] for finding in result["findings"]], records(folder)


def test_torchft_heals_a_replica_and_trains_as_on_real_gloo(tmp_path):
    program = program_of("torchft", "torchft_job.py")
    first, second = expected = real(program, tmp_path)
    assert first["weights"] == second["weights"]
    assert first["losses"][-1] < first["losses"][0]
    assert emulated(program, tmp_path, "-n", 2) == ([], expected)


def test_an_in_process_restart_recovers_from_an_exception_as_on_real_gloo(tmp_path):
    program = program_of("nvidia_resiliency_ext", "resiliency_job.py")
    expected = real(program, tmp_path, "fail")
    assert [(each["restarts"], each["first"]) for each in expected] == [(1, 3)] * 2
    fault = "raise: {rank: 1, before: all_reduce, nth: 4}"
    assert emulated(program, tmp_path, "-n", 2, "--fault", fault)[1] == expected


@pytest.mark.parametrize(("kind", "code"), [("crash", "died"), ("stall", "stalled")])
def test_an_in_process_restart_goes_on_without_a_lost_rank(tmp_path, kind, code):
    program = program_of("nvidia_resiliency_ext", "resiliency_job.py")
    fault = f"{kind}: {{rank: 2, before: all_reduce, nth: 4}}"
    codes, survivors = emulated(program, tmp_path, "-n", 3, "--no-teardown", "--fault", fault)
    assert set(codes) == {code}
    assert [(each["restarts"], each["first"], each["world"]) for each in survivors] == [
        (1, 3, 2)
    ] * 2
