"""The shell commands of the README and docs/, run page by page in a newcomer's folder."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest

from dryrank.cli import arguments
from tests.test_docs import PAGES, ROOT, as_a_scenario, blocks, is_cheap

TRAIN = """
import argparse, os
import torch, torch.distributed as dist

parser = argparse.ArgumentParser()
parser.add_argument("--checkpoint")
parser.parse_args()
dist.init_process_group("gloo")
device = f"cuda:{os.environ['LOCAL_RANK']}" if dist.get_backend() == "nccl" else "cpu"
dist.all_reduce(torch.ones(1, device=device))
"""
SPAWNING_TEST = """
import torch.distributed as dist, torch.multiprocessing as mp

def work(rank, file):
    dist.init_process_group("gloo", f"file://{file}", rank=rank, world_size=2)
    dist.barrier()

def test_barrier(tmp_path):
    mp.spawn(work, (tmp_path / "store",), nprocs=2)
"""
ROUNDS = (ROOT / "tests/cases/recv_any_source_rounds.py").read_text()
# What the pages take the reader to have.
READERS_FILES = {
    "train.py": TRAIN,
    "rounds.py": ROUNDS.replace(", src=worker if FIXED else None", ""),
    "tests/test_spawning.py": SPAWNING_TEST,
}
PROGRAMS = re.compile(r"(\w+=\S+ )*(\.venv/bin/)?(dryrank|pytest|make|pip) ")
FILE_HEADING = re.compile(r"# (\w+\.py)\n")
OWN_SCENARIO = re.compile(r" \w+\.yaml")
COSTLY = re.compile(
    r"--hardware|\b(compare|explore)\b|\.py\b|scenarios/(\s|$)|training|restarts|scale"
)


class Command(NamedTuple):
    line: str
    shown: str = ""  # of what it prints
    scenario: str | None = None  # the page's nearest
    files: tuple[tuple[str, str], ...] = ()  # names and sources that the page has shown so far

    @property
    def words(self):
        return shlex.split(self.line, comments=True)

    @property
    def is_dryrank(self):
        return self.words[0] == "dryrank" and not {"|", ">", "&&"} & set(self.words)

    @property
    def is_cheap(self):
        is_large = self.scenario and OWN_SCENARIO.search(self.line) and not is_cheap(self.scenario)
        return self.is_dryrank and not COSTLY.search(shlex.join(self.words)) and not is_large


def commands_of(page):
    """Synopses and job scripts are not commands. A block right after one shows what it prints."""
    found, files, everything = [], (), blocks(page)
    scenarios = [as_a_scenario(it.text) if it.language == "yaml" else None for it in everything]
    for index, block in enumerate(everything):
        nearest = next(filter(None, [*scenarios[index::-1], *scenarios[index:]]), None)
        text = block.text.replace("\\\n", "")
        if heading := FILE_HEADING.match(text):
            files += ((heading[1], block.text),)
        elif text.startswith("$ "):
            parts = (part.partition("\n") for part in re.split(r"^\$ ", text, flags=re.M)[1:])
            found += [Command(line, shown, nearest, files) for line, _, shown in parts]
        elif "[OPTIONS]" in text or text.startswith("#!"):
            continue
        elif block.language == "sh" or (not block.language and PROGRAMS.match(text)):
            lines = [line for line in text.splitlines() if line and not line.startswith("#")]
            found += [Command(line, "", nearest, files) for line in lines]
        elif (
            block.follows_a_block and not block.language and everything[index - 1].language == "sh"
        ):
            found[-1] = found[-1]._replace(shown=text)
    return found


COMMANDS = {page.name: found for page in PAGES if (found := commands_of(page))}
EACH = [pytest.param(it, id=name) for name, found in COMMANDS.items() for it in found]


@pytest.mark.parametrize("example", EACH)
def test_a_command_uses_options_and_targets_that_exist(example, monkeypatch):
    monkeypatch.chdir(ROOT)
    program, *words = example.words
    if example.is_dryrank:
        assert arguments.parse(words).command == words[0]
    if program == "make":
        assert re.search(f"^{words[0]}:", (ROOT / "Makefile").read_text(), re.M)
    assert [
        word for word in words if word.startswith("scenarios/") and not os.path.exists(word)
    ] == []


@pytest.fixture(autouse=True)
def activated_environment(monkeypatch):
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)


@pytest.fixture
def newcomer(command, script, tmp_path):
    """Runs a command as it is written, and holds it to what the page shows."""
    shutil.copytree(ROOT / "scenarios", tmp_path / "scenarios")
    for name, source in READERS_FILES.items():
        script(source, name)
    inherited = set()

    def follow(example):
        for name, source in example.files:
            script(source, name)
        written = {b for a, b in zip(example.words, example.words[1:], strict=False) if a == "-o"}
        for word in set(example.words) - written:
            if (
                word.endswith(".yaml")
                and example.scenario
                and (word in inherited or not os.path.exists(word))
            ):
                inherited.add(script(example.scenario, word))
        status, *printed = command(*example.words[1:]) if example.is_dryrank else shell(example)
        output = " ".join("".join(printed).split())
        assert status in allowed_statuses(example), f"{example.line}\n{''.join(printed)}"
        for part in re.split(r"\.\.\.|\n", example.shown):
            assert " ".join(part.split()) in output, "".join(printed)

    return follow


def shell(example):
    """One that names `.venv` is for a clone's own folder."""
    done = subprocess.run(
        ["bash", "-c", example.line.replace(".venv/bin/", "")],
        cwd=ROOT if ".venv/" in example.line else None,
        capture_output=True,
        text=True,
    )
    return done.returncode, done.stdout, done.stderr


def allowed_statuses(example):
    words = set(example.words)
    if example.shown.startswith(("hang: ", "mismatch: ")):
        return {1}
    if words & {"--hardware", "compare"} and words & {"nccl", "ucc"}:
        return {0, 1, 3}
    finds_a_bug = words & {"explore", "replay", "import", "--fault", "--backend"}
    return {0, 1} if finds_a_bug or OWN_SCENARIO.search(example.line) else {0}


@pytest.mark.parametrize("page", [it for it in COMMANDS if any(c.is_cheap for c in COMMANDS[it])])
def test_the_cheap_commands_of_a_page_work(newcomer, page):
    unmade = set()
    for example in COMMANDS[page]:
        files = {word for word in example.words if re.search(r"\w[./]\w*$", word)}
        if example.is_cheap and not files & unmade:
            newcomer(example)
        else:
            unmade |= {file for file in files if not os.path.exists(file)}


def test_the_tutorials_regression_test_catches_its_bug(script):
    example = COMMANDS["tutorial.md"][-1]
    for name, source in reversed(example.files):  # so that the first train.py, with the bug, stays
        script(source, name)
    status, printed, _ = shell(example)
    assert status == 1
    assert blocks(ROOT / "docs/tutorial.md")[-1].text in printed


@pytest.mark.parametrize(
    "page",
    [pytest.param(it, marks=() if it == "tutorial.md" else pytest.mark.slow) for it in COMMANDS],
)
def test_all_commands_of_a_page_work(newcomer, page):
    for example in COMMANDS[page]:
        # The make targets are the tests themselves, and they and test_packaging.py install.
        if example.words[0] not in ("make", "pip", "micromamba"):
            newcomer(example)
