"""No output replaces a file that matters."""

import json
import os
import stat
import subprocess
import sys
from pathlib import Path

import pytest

import dryrank

FINE = "world: 2\ndata: false\nsteps: [barrier]\n"
HANGS = "world: 2\ndata: false\nsteps: [{barrier: {ranks: 0}}]\n"
LOG = """\
# Collective test starting: all_reduce_perf
#  Rank  0 Group  0 Pid 1 on a device  0 [0x01] NVIDIA H100
#  Rank  1 Group  0 Pid 2 on a device  1 [0x02] NVIDIA H100
#  size  count  type  redop  root  time  algbw  busbw #wrong  time  algbw  busbw #wrong
#   (B)  (elements)                (us)  (GB/s) (GB/s)        (us)  (GB/s) (GB/s)
  1024  256  float  sum  -1  10.0  0.10  0.10  0  10.0  0.10  0.10  0
  1048576  262144  float  sum  -1  30.0  34.95  34.95  0  30.0  34.95  34.95  0
"""


@pytest.fixture
def project(script, command):
    for name in ("s.yaml", "other.yaml", "suite/a.yaml", "suite/b.yaml"):
        script(FINE, name)
    script(HANGS, "hangs.yaml")
    script("world: [2\nsteps: {", "broken.yaml")
    script(json.dumps({"world": 2, "steps": ["barrier"]}), "s.json")
    Path("wide.txt").write_text(FINE, "utf-16")
    script("gpu: a100\n", "machine.cfg")
    script("lr: 0.1\n", "settings.yml")
    script("print(1)\n", "train.py")
    script("print(1)\n", "job")
    script("#!/bin/sh\necho\n", "launch")
    script("world: 1\nscript: ../job\n", "scripted/s.yaml")
    script("1,2\n", "data.csv")
    script("0.93\n", "score.json")
    script("{% extends 'base.html' %}\n<p>mine\n", "template.html")
    script('{"format": 1, "name": "mine", "lr": 1}', "conf.json")
    script('{"lr": 1 // "high"\n "x": [}', "commented.json")
    script("<project/>", "pom.xml")
    script("<!doctype html>\n<title>Mine</title>", "index.html")
    script(LOG, "all_reduce.log")
    os.symlink("train.py", "soft.json")
    os.link("job", "hard.json")
    assert command("explore", "--workers=1", "hangs.yaml", "--save", "f.replay.json")[0] == 1
    assert command("run", "hangs.yaml", "--dumps", "dumps", "--json", "r.json")[0] == 1


def contents():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


FOREIGN = "a document that dryrank did not write"
REFUSED = {
    "run s.yaml --json conf.json": FOREIGN,
    "run s.yaml --json commented.json": FOREIGN,
    "run s.yaml --junit pom.xml": FOREIGN,
    "run s.yaml --html index.html": FOREIGN,
    "run s.yaml --json data.csv": "a file that is no earlier output",
    "run s.yaml --json score.json": FOREIGN,
    "run s.yaml --html template.html": FOREIGN,
    "run s.yaml --json job": "a script",
    "run s.yaml --json hard.json": "a script",
    "run s.yaml --json s.yaml": "the input",
    "run s.yaml --html ./suite/../s.yaml": "the input",
    "run --junit suite/a.yaml suite/b.yaml": "a scenario",
    "run suite --perfetto suite/b.yaml": "the input",
    "run scripted --json job": "the input",
    "run s.yaml --json s.json": "a scenario",
    "run s.yaml --json broken.yaml": FOREIGN,
    "run s.yaml --json wide.txt": "a scenario",
    "run s.yaml --json settings.yml": FOREIGN,
    "run s.yaml --json machine.cfg": "a cluster file",
    "run s.yaml --json soft.json": "a script",
    "run s.yaml --json launch": "a script",
    "run s.yaml --json f.replay.json": "a replay file",
    "run s.yaml --json dumps/rank_0": "a binary file",
    "run s.yaml --cluster machine.cfg --junit machine.cfg": "the input",
    "run s.yaml --json new --junit ./new": "the file of --json",
    "run s.yaml --json new --dumps new/inner": "the file of --json",
    "run s.yaml --json suite/rank_1 --dumps suite": "the file of --json",
    "run --html train.py train.py": "the input",
    "run --json hard.json job": "the input",
    "run --json data.csv train.py --data=data.csv": "the input",
    "compare s.yaml --json other.yaml": "a scenario",
    "explore hangs.yaml --save hangs.yaml": "the input",
    "explore hangs.yaml --save new --junit new": "the file of --junit",
    "replay f.replay.json --save hangs.yaml": "the input",
    "replay f.replay.json --junit f.replay.json": "a replay file",
    "report r.json --html r.json": "the input",
    "report r.json --html train.py": "a script",
    "import dumps -o s.yaml": "a scenario that was written or edited by hand",
    "fit all_reduce.log -o s.yaml": "a scenario",
    "fit all_reduce.log -o machine.cfg": "a cluster file that was written or edited by hand",
}


def test_every_command_refuses_before_anything_runs(project, command):
    before = contents()
    for line, loss in REFUSED.items():
        status, out, err = command(*line.split())
        assert (status, out) == (2, ""), line
        assert err.endswith(f" would overwrite {loss}\n"), (line, err)
        assert contents() == before, line


def test_the_api_refuses_too(project):
    before, result = contents(), dryrank.run("s.yaml")
    found = dryrank.explore("hangs.yaml", workers=1)
    for save in (
        *(result.save, result.save_html, result.save_perfetto, found.save),
        lambda file: dryrank.explore("hangs.yaml", save=file),
        lambda file: dryrank.import_dumps("dumps", scenario=file),
    ):
        for file in ("s.yaml", Path("train.py"), "machine.cfg", "dumps/rank_0"):
            with pytest.raises(dryrank.InputError, match="would overwrite"):
                save(file)
    assert contents() == before


def test_an_earlier_output_is_replaced_and_keeps_its_mode(project, command):
    Path("old.json").write_text("old\n")
    for line, file in {
        "run s.yaml --json old.json": "old.json",
        "run suite --json suite/all.json": "suite/all.json",
        "run s.yaml --junit x.xml": "x.xml",
        "run hangs.yaml --html x.html": "x.html",
        "run s.yaml --perfetto p.json": "p.json",
        "run s.yaml --dumps dumps": "dumps/rank_0",
        "explore --workers=1 hangs.yaml --json e.json --save f.replay.json": "e.json",
        "replay f.replay.json --save f.replay.json": "f.replay.json",
        "import dumps -o dumps/again.yaml --json dumps/r.json": "dumps/again.yaml",
        "fit all_reduce.log -o fitted.yaml": "fitted.yaml",
    }.items():
        first = command(*line.split())[0]
        os.chmod(file, 0o640)
        os.utime(file, (0, 0))
        assert command(*line.split())[0] == first != 2, line
        assert (stat.S_IMODE(os.stat(file).st_mode), os.stat(file).st_mtime > 0) == (0o640, True)


def test_an_output_that_was_cut_off_is_replaced(script, command):
    line = "run", script(FINE, "s.yaml"), "--json", "r.json"
    command(*line)
    whole = Path("r.json").read_text()
    for length in (0, 1, 12, 30, len(whole) // 2):
        Path("r.json").write_text(whole[:length])
        assert command(*line)[0] == 0, length
        assert json.loads(Path("r.json").read_text())["outcome"] == "ok"


@pytest.mark.usefixtures("warm")
@pytest.mark.parametrize("line", ["run --json", "explore --workers=1 --runs=1 --save"])
def test_a_file_that_the_run_wrote_is_kept_and_so_is_the_output(script, command, line):
    script("open('ck.pt', 'w').write('weights'); raise KeyError", "train.py")
    status, _, err = command(*line.split(), "ck.pt", "--junit", "j.xml", "-n", "1", "train.py")
    assert (status, Path("ck.pt").read_text()) == (2, "weights")
    assert "it went to ck.dryrank-1.pt" in err
    assert json.loads(Path("ck.dryrank-1.pt").read_text())
    assert "KeyError" in Path("j.xml").read_text()


def test_a_written_scenario_is_the_users_own_once_it_is_edited(project, command):
    command("import", "dumps", "-o", "mine.yaml")
    Path("mine.yaml").write_text(edited := "seed: 3\n" + Path("mine.yaml").read_text())
    assert command("import", "dumps", "-o", "mine.yaml")[0] == 2
    assert Path("mine.yaml").read_text() == edited


def test_a_log_that_stdout_is_appended_to_is_kept(script):
    script("earlier\n", "log")
    argv = [sys.executable, "-m", "dryrank", "run", script(FINE, "s.yaml"), "--json", "/dev/stdout"]
    with open("log", "a") as log:
        subprocess.run(argv, stdout=log, check=True)
    first, second = Path("log").read_text().splitlines()
    assert (first, json.loads(second)["outcome"]) == ("earlier", "ok")
