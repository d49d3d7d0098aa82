import json
import random

import pytest

from dryrank.report import reading
from dryrank.report.page import render_page
from dryrank.report.perfetto import render_perfetto
from dryrank.report.saved_runs import render_text
from emulator.errors import InputError
from tests.report import samples

ODD_VALUES = [
    *(None, True, -1, -2, 0, 1, 3, 2**20, 2**63, 10**400, 1e12, -1e12, 1e300, 1e-300, 0.5),
    *(float("nan"), "", "send", samples.HOSTILE, [], {}, [[]], [-1], [[0, 2**40, 1]], [[1, 0, 0]]),
]


def edited(name, path, value):
    data = parent = samples.data(name)
    for key in path[:-1]:
        parent = parent[key]
    parent[path[-1]] = value
    return json.dumps(data).encode()


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", ": the file is empty"),
        (b'{"format": 1, "outcome": "ha', ":1: the file is cut off"),
        (b'{"format": 1,\n"passed": tr', ":2: the file is cut off"),
        (b'{"name": "\xc3', ":1: the file is cut off"),
        (b'{"format": 1,, "seed": 0}', ":1: not valid JSON at column 14"),
        (b'{"name": "\xff"}', ":1: this is not UTF-8"),
        (b"\x80\x04\x95 a pickle {", ": this is not a result file"),
        (b"world: 4\nsteps: [all_reduce: {}]", ": this is not a result file"),
        (b"[{}]", ": this is not a result file"),
        (b'{"format": 1}', ": this is not a result file"),
        (b'{"format": true, "outcome": "ok"}', ": this is not a result file"),
        (b'{"format": 2, "verdict": 0}', ": it has format 2, which is newer"),
        (b'{"dryrank": "replay", "format": 1}', ": this is a replay file"),
        (b'{"version": "2.10", "entries": []}', ": this looks like a Flight Recorder dump"),
        (b'{"format": 1, "outcome": "ok"}', ": culprits: this is missing"),
        (b'{"a": ' + b"[" * 40 + b"]" * 40 + b"}", ": it is nested deeper than the limit of 40"),
        (b'{"a": ' + b"[" * 100_000, ": it is nested deeper than the limit of 40"),
        (b'{"a": ' + b"9" * 5000 + b"}", ": it has a number of thousands of digits"),
        ((("trace", "calls", 2, "posted"), "soon"), ": trace.calls[2].posted: it should be a"),
        ((("trace", "calls", 2, "seq"), "3"), ": trace.calls[2].seq: it should be a valid int"),
        ((("ranks", 1), 7), ": ranks[1]: it should be a valid dictionary (has"),
        ((("trace", "calls", 2, "site"), 9), ": trace.calls[2].site: 9 is out of range"),
        ((("trace", "ends"), [0]), ": trace.ends: there should be one for each rank"),
        ((("trace", "waits", "nodes", 0, "ranks"), [[0, 2**40, 1]]), ": trace.waits: these are"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_named_with_its_cause(command, tmp_path, content, cause):
    file = tmp_path / "result.json"
    file.write_bytes(content if isinstance(content, bytes) else edited("stall", *content))
    status, _, said = command("report", file, "--html", tmp_path / "page.html")
    assert status == 2
    assert said.startswith(f"dryrank: {file}{cause}")
    assert not (tmp_path / "page.html").exists()


def test_a_bad_field_in_a_suite_is_named_by_its_path(command, tmp_path):
    hardware = samples.data("stall") | {"seed": None}
    result = {"agree": True, "emulated": samples.data("stall"), "hardware": hardware}
    entry = {"file": "a.yaml", "status": "passed", "summary": "", "result": result}
    (file := tmp_path / "result.json").write_text(json.dumps({"format": 1, "scenarios": [entry]}))
    assert ": scenarios[0].result.hardware.seed: it should be" in command("report", file)[2]


def test_what_is_no_file_is_refused(command, tmp_path):
    assert "no such file" in command("report", tmp_path / "gone.json")[2]
    assert "is a directory" in command("report", tmp_path)[2]
    assert "not a result file" in command("report", "/dev/zero")[2]


def test_a_file_past_the_size_limit_is_refused(command, monkeypatch):
    monkeypatch.setattr(reading, "MAX_FILE_BYTES", 1000)
    assert "larger than the limit" in command("report", samples.STORED)[2]


def test_keys_of_a_later_release_are_passed_over(command, tmp_path):
    (file := tmp_path / "result.json").write_bytes(edited("stall", ("trace", "news"), [{}]))
    assert command("report", file)[0] == 0


def places(data):
    keys = data if isinstance(data, dict) else range(len(data))
    for key in keys:
        yield data, key
        if isinstance(data[key], dict | list):
            yield from places(data[key])


def damaged(chance):
    data = samples.data(chance.choice(["stall", "restart", "exchange", "queued", "stored"]))
    if chance.random() < 0.2:
        data["trace"]["folds"] = [{"shown": 0, "ranks": [[0, 1, 1]], "same": "calls"}]
    if chance.random() < 0.1:
        data = {"format": 1, "agree": False, "emulated": data, "hardware": samples.data("cycle")}
    if chance.random() < 0.1:
        entry = {"file": "a.yaml", "status": "failed", "summary": "", "result": data}
        data = {"format": 1, "scenarios": [entry]}
    for _ in range(chance.randint(1, 2)):
        parent, key = chance.choice(list(places(data)))
        if chance.random() < 0.2:
            del parent[key]
        else:
            # A value of the right type gets past validation more often, and on to the renderers.
            alike = [value for value in ODD_VALUES if type(value) is type(parent[key])]
            value = chance.choice(alike if chance.random() < 0.5 else ODD_VALUES)
            parent[key] = json.loads(json.dumps(value))
    content = bytearray(json.dumps(data).encode())
    if chance.random() < 0.15:
        start = chance.randrange(len(content))
        content[start : start + chance.choice([0, 1, 9, len(content)])] = chance.randbytes(1)
    return content


@pytest.mark.parametrize("files", [250, pytest.param(20_000, marks=pytest.mark.slow)])
def test_a_damaged_file_is_refused_or_shown(tmp_path, files):
    file, chance, shown = tmp_path / "result.json", random.Random(files), 0
    for _ in range(files):
        file.write_bytes(damaged(chance))
        try:
            data = reading.read_result(str(file))
        except InputError:
            continue
        assert b"<img" not in render_page(data)
        assert json.loads(render_perfetto(data))["traceEvents"] is not None
        assert isinstance(render_text(data), str)
        shown += 1
    assert 0.1 < shown / files < 0.9
