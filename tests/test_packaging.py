import site
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
SCRIPT = """
import dryrank, torch, torch.distributed as dist
dist.init_process_group("gloo")
total = torch.ones(1)
dist.all_reduce(total)
print(total.item(), dryrank.__file__)
"""


def call(*command, **options):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, **options).stdout


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_runs_a_script_outside_the_checkout(source, tmp_path):
    target = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        call(sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path, cwd=ROOT)
        (target,) = tmp_path.glob("*.whl")
    call(sys.executable, "-m", "venv", tmp_path / "env")
    # torch and the other dependencies are borrowed. A .pth file does not lead to further ones,
    # so the checkout stays out of sight.
    (packages,) = (tmp_path / "env").glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text(site.getsitepackages()[0])
    call(tmp_path / "env/bin/pip", "install", "--ignore-installed", "--no-deps", target)
    (tmp_path / "train.py").write_text(SCRIPT)
    printed = call(tmp_path / "env/bin/dryrank", "run", "-n", "2", "train.py", cwd=tmp_path)
    assert printed == f"2.0 {packages}/dryrank/__init__.py\n" * 2
    installed = tmp_path / "env/bin/dryrank"
    call(
        installed,
        "report",
        ROOT / "tests/report/stored/format_1.json",
        "--html",
        "page.html",
        cwd=tmp_path,
    )
    assert "class Timeline" in (tmp_path / "page.html").read_text()
    call(installed, "scenarios", "recovery", "--copy", "mine", cwd=tmp_path)
    assert "4 passed" in call(installed, "run", "mine", cwd=tmp_path)
