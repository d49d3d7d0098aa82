"""Dumps from torch's own recorder, of cases run on real Gloo.

`python -m tests.incidents.real_runs` writes the kept copies anew.
"""

import json
import os
import pickle
import pickletools
import re
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).parent
KEPT = HERE / "dumps"
NAMES = ("ddp_uneven_shards", "metric_on_rank0", "fsdp_save_rank0")
CASES = [
    case
    for case in json.loads((HERE.parent / "cases/cases.json").read_text())
    if case["name"] in NAMES
]


def folder_name(case, is_fixed):
    return case["name"] + "_fixed" * is_fixed


def record(case, is_fixed, folder):
    folder.mkdir(parents=True, exist_ok=True)
    launch = ["--nproc-per-node", str(case["world"]), "--standalone", "--local-addr", "127.0.0.1"]
    program = [HERE / "saving.py", HERE.parent / "cases" / f"{case['name']}.py", folder]
    settings = {"FIXED": str(int(is_fixed)), "CASE_TIMEOUT": "60" if is_fixed else "15"}
    subprocess.run(
        [sys.executable, "-m", "torch.distributed.run", *launch, *program],
        env=os.environ
        | settings
        | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"},
        capture_output=True,
        timeout=300,
    )


def make_portable(file):
    content = pickle.loads(file.read_bytes())
    for frame in (frame for entry in content["entries"] for frame in entry["frames"]):
        shorter = re.sub(
            r".*/(?=site-packages/|lib/python3[.\d]+/(?!site-))", "", frame["filename"]
        )
        frame["filename"] = sys.intern(shorter.removeprefix(f"{HERE.parent.parent}/"))
    file.write_bytes(pickletools.optimize(pickle.dumps(content, protocol=2)))


if __name__ == "__main__":
    for case in CASES:
        for is_fixed in (False, True):
            record(case, is_fixed, folder := KEPT / folder_name(case, is_fixed))
            for file in folder.iterdir():
                make_portable(file)
