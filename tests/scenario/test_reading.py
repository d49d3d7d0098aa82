import json
import re
from pathlib import Path

import jsonschema
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from ruamel.yaml import YAML

import dryrank
from emulator.scenario.loading import load
from emulator.scenario.model import json_schema

ROOT = Path(__file__).parents[2]
CLEAN = """\
name: Café
world: 3
backend: gloo
timeout: 60s
steps:
  - all_reduce: {shape: [4], dtype: int64, op: max}
  - barrier: {}
faults:
  - stall: {rank: 1, before: barrier}
expect:
  outcome: hang
  culprits: [1]
"""
AS_JSON = json.dumps(YAML(typ="safe").load(CLEAN), indent="\t")
SHOUTED = CLEAN.upper().replace("CAFÉ", "Café").replace("ALL_REDUCE", "All-Reduce")


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("bom.yaml", CLEAN.encode("utf-8-sig")),
        ("crlf.yml", CLEAN.replace("\n", "\r\n").encode()),
        ("wide.yaml", CLEAN.replace("\n", "\r\n").encode("utf-16")),
        ("no-bom.yaml", CLEAN.encode("utf-16-be")),
        ("tabs.json", AS_JSON.encode()),
        ("SHOUTED.YAML", SHOUTED.encode()),
        ("bare.yaml", CLEAN.replace("60s", "60").replace("barrier: {}", "barrier").encode()),
        ("minute.yaml", CLEAN.replace("60s", "1 min").replace("world: 3", "world: '3'").encode()),
        ("marked.yaml", f"---\n{CLEAN}...\n".encode()),
        ("merged.yaml", CLEAN.replace("{rank: 1, ", "{<<: {rank: 1, nth: 2}, nth: 1, ").encode()),
    ],
)
def test_another_spelling_reads_as_the_clean_file_does(tmp_path, name, data):
    (tmp_path / "clean.yaml").write_text(CLEAN)
    (tmp_path / name).write_bytes(data)
    clean, other = (dryrank.run(tmp_path / file) for file in ("clean.yaml", name))
    assert (other.passed, other.name, other.digest) == (True, "Café", clean.digest)
    assert re.search(rf"(?i){name}:\d+   \W*barrier", str(other))


@pytest.mark.parametrize(
    ("old", "new", "line", "cause"),
    [
        ("world", "wrold", 2, "unknown key 'wrold'; did you mean 'world'?"),
        ("all_reduce", "allreduce", 6, "unknown step 'allreduce'; did you mean 'all_reduce'?"),
        ("stall", "stal", 9, "unknown fault 'stal'; did you mean 'stall'?"),
        ("shape", "shap", 6, "did you mean 'shape'?"),
        ("int64", "int65", 6, "unknown dtype 'int65'; did you mean 'int64'?"),
        ("before: barrier", "before: barier", 9, "did you mean 'barrier'?"),
        ("hang", "hung", 11, "did you mean 'hang'?"),
        ("world: 3", "world: three", 2, "expected a whole number, not 'three'"),
        ("world: 3", "world: true", 2, "expected a whole number, not true"),
        ("world: 3", "world: 0", 2, "must be at least 1"),
        ("world: 3\n", "", 1, "say how many ranks there are"),
        ("60s", "soon", 4, "expected a duration"),
        ("60s", "-5s", 4, "expected a duration"),
        ("op: max", "value: 1.5", 6, "int64 cannot hold 1.5"),
        ("barrier: {}", "{barrier: {ranks: 0}, ranks: 1}", 7, "`ranks` is given twice"),
        ("[4]", "[4, x]", 6, "expected a shape"),
        ("rank: 1", "rank: 3", 9, "rank 3 is out of range: the world has ranks 0 to 2"),
        ("[1]", "[-1]", 12, "rank -1 is out of range"),
        ("barrier: {}", "barrier: {ranks: 0-7}", 7, "rank 7 is out of range"),
        ("barrier: {}", "barrier: {group: left}", 7, "unknown group 'left'"),
        ("barrier: {}", "wait: grads", 7, "unknown result 'grads'"),
        ("barrier: {}", "send: {}", 7, "'dst' is missing"),
        ("barrier: {}", "repeat: 3", 7, "`repeat` needs `steps`"),
        ("barrier: {}", "broadcast:\n    src: 1", 8, "`src` belongs inside `broadcast`"),
        ("  - barrier", "    barrier", 7, "are two steps"),
        (", before: barrier", "", 9, "say when"),
        ("before: barrier", "before: any, after: any", 9, "not both"),
        ("stall: {", "nan: {", 9, "`nan` cannot hit barrier"),
        ("timeout: 60s", "world: 4", 4, "'world' is given twice; see line 2"),
        ("timeout: 60s", "World: 3", 4, "'world' is given twice"),
        ("timeout: 60s", "script: train.py", 4, "give `steps` or `script`, not both"),
        ("timeout: 60s", "version: 2", 4, "version 2 needs a newer one"),
        ("  - barrier", "\t- barrier", 7, "tab"),
        ("  - barrier", '  - "\\U99999999"', 7, "names no character"),
        ("[4]", "[4", 6, "not valid YAML"),
        ("expect:", "---\nexpect:", 11, "a second document"),
        ("Café", "!!python/object/apply:os.mkdir [made]", 1, "a scenario is plain data"),
        ("Café", "&a [*a]", 1, "refers to nothing"),
        (CLEAN, "", 1, "the file is empty"),
        (CLEAN, "# only this\n", 1, "the file is empty"),
        (CLEAN, "- barrier\n", 1, "expected a scenario"),
        (CLEAN, "world: 2\nscript: gone.py\n", 2, "gone.py: no such file"),
        (CLEAN, "world: 2\nentry: json:lods\n", 2, "did you mean 'loads'?"),
        (CLEAN, "world: 2\nentry: json\n", 2, "expected module:function"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_mistake_gets_its_file_line_and_cause(command, script, tmp_path, old, new, line, cause):
    status, out, err = command("run", script(CLEAN.replace(old, new), "bad.yaml"))
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert err.startswith(f"dryrank: bad.yaml:{line}: ")
    assert cause in err
    assert [path.name for path in tmp_path.iterdir()] == ["bad.yaml"]


LAUGHS = "".join(f"k{n + 1}: &k{n + 1} [{f'*k{n}, ' * 9}]\n" for n in range(30))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (CLEAN + "#" * 2**20, "larger than the limit of 1 MiB"),
        ("steps: " + "[" * 5000, "deeper than the limit of 40"),
        (f"k0: &k0 1\n{LAUGHS}", "200,000 values, aliases expanded"),
        (CLEAN.replace("world: 3", "world: 10000000000"), "past the limit of 1,048,576"),
        (CLEAN.replace("world: 3", "cluster: {nodes: 99999, gpus_per_node: 99}"), "past the limit"),
        (CLEAN.replace("[4]", "[65536, 65536]"), "past the limit of 16 GiB"),
        (CLEAN.replace("shape: [4]", "bytes: 1TiB"), "past the limit of 16 GiB"),
    ],
    ids=lambda value: value[:12],
)
def test_a_file_past_a_limit_is_refused(script, text, cause):
    with pytest.raises(dryrank.InputError, match=rf"^big.yaml:\d+: .*{cause}"):
        dryrank.run(script(text, "big.yaml"))


def test_steps_that_cannot_fit_in_memory_are_the_machines_fault():
    with pytest.raises(dryrank.MachineError, match="GiB on 4096 ranks"):
        dryrank.run({"world": 4096, "steps": [{"all_gather": {"bytes": "8GiB"}}]})


def test_text_that_is_not_unicode_names_its_line(tmp_path):
    (tmp_path / "old.yaml").write_bytes(f"# Saved long ago\n{CLEAN}".encode("cp1252"))
    with pytest.raises(dryrank.InputError, match=r"old.yaml:2: .*save it as UTF-8"):
        dryrank.run(tmp_path / "old.yaml")


PIECES = st.sampled_from([*"[]{}:,-&*!|>#'\"%\n\t 0é", "null", "1e999", ".nan", "ranks: ", "- "])


@settings(max_examples=150)
@given(st.lists(st.tuples(st.integers(0, len(CLEAN)), st.integers(0, 8), PIECES), max_size=3))
def test_a_damaged_file_is_read_or_refused_with_its_line(tmp_path, edits):
    text = CLEAN
    for at, length, piece in edits:
        text = text[:at] + piece + text[at + length :]
    (file := tmp_path / "damaged.yaml").write_text(text)
    try:
        outcome = f"{file}:1: {load(str(file)).scenario.version}"
    except dryrank.InputError as error:
        outcome = str(error)
    assert 1 <= int(outcome.removeprefix(f"{file}:").partition(":")[0]) <= text.count("\n") + 2


def test_variables_and_arguments_reach_a_script_as_they_were_typed(script, warm):
    script("import os, sys; print(os.environ['V'], os.environ['ON'], *sys.argv[1:])", "in/a.py")
    text = "world: 1\nscript: a.py\nargs: [--lr, 1e-3, 007]\nenv: {V: 1.10, ON: true}\n"
    assert dryrank.run(script(text, "in/a.yaml")).ranks[0].stdout == "1.10 true --lr 1e-3 007\n"


def test_entries_of_the_same_name_stay_apart(script, isolation):
    for folder in ("one", "two"):
        script(f"def main(rank, extra): return {folder!r}, rank, extra", f"{folder}/job.py")
        file = script("world: 2\nentry: job:main\nargs: [{a: 1}]\n", f"{folder}/job.yaml")
        assert dryrank.run(file, isolation=isolation).values[1] == (folder, 1, {"a": 1})


def test_a_scenarios_timeout_overrides_the_programs(script):
    source = """
        import datetime, torch, torch.distributed as dist
        def main(rank):
            dist.init_process_group("gloo", timeout=datetime.timedelta(hours=1))
            dist.recv(torch.zeros(1), 1 - rank)
    """
    script(source, "job.py")
    result = dryrank.run({"world": 2, "timeout": "7s", "entry": "job.py:main"})
    assert round(result.virtual_seconds) == 7


def test_what_the_caller_gives_overrides_the_scenario():
    own = {"cluster": {"nodes": 2, "gpus_per_node": 3}, "seed": 5, "steps": ["all_reduce"]}
    assert (len((plain := dryrank.run(own)).ranks), plain.seed) == (6, 5)
    assert (len((other := dryrank.run(own, world=4, seed=0)).ranks), other.seed) == (4, 0)


def test_the_published_schema_is_current_and_tells_good_from_bad():
    assert (ROOT / "docs/scenario.schema.json").read_text() == json_schema()
    validator = jsonschema.Draft202012Validator(json.loads(json_schema()))
    validator.check_schema(validator.schema)
    for file in (ROOT / "scenarios").glob("*/*.yaml"):
        validator.validate(json.loads(json.dumps(YAML(typ="safe").load(file))))
    for old, new in [
        ("world", "wrold"),
        ("barrier: {}", "barier"),
        ("int64", "int65"),
        ("rank: 1", "rank: x"),
    ]:
        assert not validator.is_valid(YAML(typ="safe").load(CLEAN.replace(old, new)))
