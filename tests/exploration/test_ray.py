"""Against a Ray of its own, which listens on the loopback address and contacts nothing else."""

import importlib.util
import os
import subprocess
import sys
import tempfile

import pytest

from tests.exploration.programs import explore, gathers_as_they_come, reduces

HAS_RAY = importlib.util.find_spec("ray") is not None

QUIET = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # or it finds its address by dialling out
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_enable_gpu_metrics_collection": "0",
}

# Even with the dashboard and usage reporting off, Ray's API server asks the clouds' metadata
# services where it is, and so may the search for accelerators. Neither has a switch. `patch`
# raises if a name has gone, so a Ray that has moved them is not started.
CLUSTER = """
import sys
from unittest.mock import patch

import ray

with (
    patch("ray._private.node.Node.start_api_server"),
    patch(
        "ray._private.resource_and_label_spec.ResourceAndLabelSpec._get_current_node_accelerator",
        return_value=(None, 0),
    ),
):
    context = ray.init(
        "local", num_cpus=2, num_gpus=0, include_dashboard=False, object_store_memory=100 << 20,
        _node_ip_address="127.0.0.1", _temp_dir=sys.argv[1], log_to_driver=False,
    )
print(context.address_info["gcs_address"], flush=True)
sys.stdin.read()
ray.shutdown()
"""


@pytest.fixture(scope="module")
def address():
    if not HAS_RAY:
        pytest.skip("needs dryrank[ray]; `make test-ray` runs it")
    with pytest.MonkeyPatch.context() as patches, tempfile.TemporaryDirectory() as folder:
        for name, value in QUIET.items():
            patches.setenv(name, value)
        command = [sys.executable, "-c", CLUSTER, folder]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen(command, **pipes) as cluster:
            started = cluster.stdout.readline().strip()
            assert started.startswith("127.0.0.1:")
            yield started


@pytest.mark.parametrize(
    ("program", "options"), [(gathers_as_they_come, {}), (reduces, {"sweep": True})]
)
def test_the_verdict_on_ray_is_that_of_one_worker(address, program, options):
    assert str(explore(program, ray=address, workers=2, **options)) == str(
        explore(program, **options)
    )


def test_a_script_runs_in_rays_workers(address, script, command, tmp_path_factory, monkeypatch):
    monkeypatch.setenv("MARKS", str(marks := tmp_path_factory.mktemp("marks")))
    file = script("""
        import os, psutil
        names = [" ".join(it.cmdline()) for it in psutil.Process().parents()]
        open(os.path.join(os.environ["MARKS"], str(any("ray::" in it for it in names))), "w")
    """)
    assert command("explore", "--ray", address, "--workers", 1, "--runs", 4, file)[0] == 0
    assert sorted(os.listdir(marks)) == ["False", "True"]


@pytest.mark.skipif(HAS_RAY, reason="Ray is installed")
def test_without_ray_the_extra_is_named(script, command):
    status, _, said = command("explore", "--ray", "127.0.0.1:1", script(""))
    assert (status, "dryrank[ray]" in said) == (3, True)
