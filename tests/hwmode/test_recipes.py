"""The CI recipes of docs/hardware.md pass, with the emulator in the hardware's place."""

import re
import shlex
import shutil

from ruamel.yaml import YAML

from tests.test_docs import ROOT, blocks

ONLY_ON_HARDWARE = r"--hardware|--share-gpus|--deadline \S+"


def recipes():
    """The arguments of each `dryrank` command in the GitHub Actions job and the Slurm script."""
    texts = [block.text for block in blocks(ROOT / "docs/hardware.md")]
    (job,) = (YAML(typ="safe").load(text) for text in texts if "runs-on" in text)
    (slurm,) = (text.replace("\\\n", " ") for text in texts if "#SBATCH" in text)
    lines = [step.get("run", "") for step in job["jobs"]["scenarios"]["steps"]] + slurm.split("\n")
    return [found[1] for line in lines if (found := re.search(r"dryrank (run .*)", line))]


def test_the_recipes_exit_with_0(command, script, tmp_path):
    shutil.copytree(ROOT / "scenarios", tmp_path / "scenarios")
    emulated = [tuple(shlex.split(re.sub(ONLY_ON_HARDWARE, "", line))) for line in recipes()]
    assert len(emulated) == 3
    for words in dict.fromkeys(emulated):
        status, out, _ = command(*words)
        assert status == 0, out
        assert int(re.search(r"(\d+) passed", out)[1]) > 50
