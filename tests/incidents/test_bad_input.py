import json
import os
import pickle
import random
import struct
import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import dryrank
from dryrank.inputs import trials
from emulator.errors import InputError
from emulator.incidents import files, plain_data
from emulator.incidents.dump import InternTable
from emulator.incidents.plain_data import UnreadableDump
from emulator.incidents.reading import read_dump
from tests.incidents.jobs import FAULTS, Job, verdict
from tests.incidents.real_runs import KEPT

WORDS = st.sampled_from(["", "a", "\x86r\xff", '"[\\', "long" * 100])
PLAIN = st.recursive(
    st.none() | st.booleans() | st.integers(-(2**63), 2**63) | st.floats(allow_nan=False) | WORDS,
    lambda inner: st.lists(inner) | st.dictionaries(WORDS, inner),
    max_leaves=12,
)


@settings(max_examples=15)
@given(st.lists(PLAIN, max_size=3), st.integers(2, 5))
def test_plain_data_loads_as_it_was_written_but_for_tuples(values, protocol):
    assert plain_data.load(pickle.dumps((values, tuple(values)), protocol)) == [values, values]
    assert plain_data.load(json.dumps(values).encode()) == values


def test_a_pickle_runs_nothing(tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    for protocol in range(6):
        with pytest.raises(UnreadableDump):
            plain_data.load(pickle.dumps({"entries": [Trap()]}, protocol))
    assert list(tmp_path.iterdir()) == []


def doubled(times):
    value = [1]
    for _ in range(times):
        value = [value, value]
    return value


def circular():
    (value := []).append(value)
    return value


def with_entry(count=1, **fields):
    return pickle.dumps({"entries": [Job(1).call().entries[0][0] | fields] * count}, 2)


HOSTILE = {
    "a memo of 2**31 slots": b"\x80\x02Nr\xff\xff\xff\x7f.",
    "text that claims 4 GiB": b"\x80\x02X\xff\xff\xff\xffabc.",
    "bytes that claim 8 GiB": b"\x80\x05\x96" + struct.pack("<Q", 2**33) + b"abc.",
    "a frame that claims 8 GiB": b"\x80\x04\x95" + struct.pack("<Q", 2**33) + b"N.",
    "a number of a megabyte": b"\x80\x02\x8b" + struct.pack("<I", 2**20) + b"\1" * 2**20 + b".",
    "a key too deep to hash": b"\x80\x02}N" + b"\x85" * 20_000 + b"Ns.",
    "a key too wide to hash": b"\x80\x02}Nq\0" + b"h\0\x86q\0" * 100 + b"Ns.",
    "lists too deep to walk": with_entry(input_sizes="?").replace(
        b"X\1\0\0\0?", b"]" * 20_000 + b"a" * 19_999
    ),
    "a set": pickle.dumps({1}, 4),
    "a persistent id": b"\x80\x02K\1Q.",
    "sizes that double 100 times": with_entry(input_sizes=doubled(100)),
    "sizes that hold themselves": with_entry(input_sizes=circular()),
    "a stack that holds itself": with_entry(frames=circular()),
    "one long list in every entry": with_entry(10_000, input_dtypes=["Float"] * 10_000),
    "one long stack in every entry": with_entry(10_000, frames=[{}] * 10_000),
    "a tensor of 100 dimensions": with_entry(input_sizes=[[2**62] * 100]),
    "a time out of range": with_entry(time_created_ns=2**63),
    "a rank out of range": b'{"version": "2.10", "pg_config": {"0": {"ranks": "[4000000000]"}}}',
    "deep JSON": b"[" * 100_000,
    "deep JSON behind a quoted bracket": b'["\\"]", ' * 5000,
    "a JSON number of 100,000 digits": b"[" + b"9" * 100_000 + b"]",
}


@pytest.mark.parametrize("name", HOSTILE)
def test_a_hostile_file_is_refused_in_little_memory(name):
    tracemalloc.start()
    try:
        with pytest.raises(UnreadableDump):
            read_dump(HOSTILE[name], InternTable())
        assert tracemalloc.get_traced_memory()[1] < 20 << 20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("as_json", [False, True])
def test_files_of_no_use_are_named_and_the_rest_are_used(as_json, tmp_path, monkeypatch):
    monkeypatch.setattr(files, "FILE_BYTES", 1 << 20)
    job = Job(4).call().call(ranks=[0, 1, 3], done=False).call("reduce", ranks=[2], done=False)
    cut = job.save(tmp_path, as_json=as_json) / "trace_1"
    cut.write_bytes(cut.read_bytes()[:300])
    (tmp_path / "slurm-4242.out").write_text("step 1\n")
    (tmp_path / "config.json").write_text('{"lr": 0.1}')
    (tmp_path / "model_9.pt").write_bytes(pickle.dumps(range(3)))
    (tmp_path / "core.17").write_bytes(bytes(2 << 20))
    (tmp_path / "gone").symlink_to(tmp_path / "nowhere")
    os.mkfifo(tmp_path / "pipe")
    result = dryrank.import_dumps(tmp_path)
    assert (verdict(result), len(result.ranks)) == (("mismatch", ["kind-mismatch"], [2]), 4)
    assert "no usable dump of rank 1" in result.notices[0]
    assert {notice.removeprefix(f"{tmp_path}/") for notice in result.notices[1:]} == {
        "trace_1 was left out: it is cut off",
        "slurm-4242.out was left out: it is no dump, and as a log it shows no failure",
        "config.json was left out: it is not a Flight Recorder dump",
        "model_9.pt was left out: it holds more than plain data",
        "core.17 was left out: it is larger than 1 MiB",
        "gone was left out: it is not a file that can be read",
        "pipe was left out: it is not a file that can be read",
    }


def test_a_cut_off_file_does_not_make_its_rank_a_culprit(tmp_path):
    (Job(3, "gloo").call(times=3).save(tmp_path) / "trace_2").write_bytes(b"\x80\x02}")
    result = dryrank.import_dumps(tmp_path)
    assert (result.outcome, result.confidence) == ("ok", "low")


def test_a_dump_cannot_have_any_file_of_this_machine_shown(tmp_path):
    (secret := tmp_path / "token").write_text("hunter2\n")
    frames = [{"name": "f", "filename": name, "line": 1} for name in (str(secret), "a\0.py")]
    result = Job(3).call(ranks=[0, 1], done=False, frames=frames).diagnose(tmp_path / "dumps")
    assert result.culprits == [2]
    assert "hunter2" not in json.dumps(result.to_dict())


def test_a_dumps_words_stay_text(tmp_path, command):
    evil = "\x1b[2J\r\nscript: x\u2028\x85\u202e\ud800"
    frames = [{"name": evil, "filename": f"{evil}.py", "line": 1}]
    fields = {"frames": frames, "dtype": evil, "process_group": ("1", evil)}
    job = Job(4, **{"1": range(3)}).call(group="1", **fields)
    job.call(evil, group="1", ranks=[0, 1], done=False, **fields).save(tmp_path)
    (tmp_path / evil[:-1]).write_text("stray")
    status, *printed = command("import", tmp_path, "-o", scenario := tmp_path / ".made.yaml")
    assert status == 1
    assert "\\x1b[2J\\r\\nscript: x" in printed[0]
    for line in "".join([*printed, scenario.read_text()]).split("\n"):
        assert line.isprintable()
        assert not line.startswith("script")
    assert dryrank.run(scenario).passed


ODD_VALUES = [
    *(
        None,
        True,
        -1,
        0,
        1,
        2,
        7,
        2**31,
        2**62,
        2**63,
        0.5,
        float("nan"),
        "",
        "0",
        "1",
        "default_pg",
    ),
    *(
        "completed",
        "[0, 0]",
        "[3, 1]",
        "[]",
        "Half",
        "\n",
        [],
        [[]],
        [[0]],
        [[2**62] * 30],
        {},
        [{}],
    ),
    *(
        ["9", "default_pg"],
        ["0"],
        [[3], [4]],
        [None],
        "nccl:send",
        "nccl:coalesced",
        "gloo:barrier",
    ),
    *("nccl:send 0->0", "nccl:recv 1<-9", "nccl:recv 0<-1", "nccl:all_to_all", "nccl:all_gather"),
    *("nccl:ALLGATHER_coalesced", "nccl:reduce_scatter", "nccl:_reduce_oop", "gloo:send 0->1"),
]


def spoil(value, rng):
    """Changes, removes or repeats something, at any depth."""
    key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
    key = (
        "entries" if isinstance(value, dict) and "entries" in value and rng.random() < 0.7 else key
    )
    depth = 0.97 if key == "entries" or isinstance(value, list) else 0.4
    if isinstance(value[key], list | dict) and value[key] and rng.random() < depth * 0.9:
        spoil(value[key], rng)
    elif (choice := rng.random()) < 0.2:
        del value[key]
    elif choice < 0.6 and isinstance(value, list):
        value.insert(rng.randrange(len(value)), value[key])
    else:
        value[key] = json.loads(json.dumps(rng.choice(ODD_VALUES)))


def scramble(data, rng):
    at = rng.randrange(len(data))
    return rng.choice(
        [
            data[:at],
            data[:at] + rng.randbytes(1) + data[at + 1 :],
            data[:at] + data[rng.randrange(at + 1) :],
        ]
    )


def originals(rng):
    if rng.random() < 0.15:
        folder = rng.choice(sorted(it for it in KEPT.iterdir() if it.name != "sample"))
        return [plain_data.load(file.read_bytes()) for file in sorted(folder.iterdir())]
    job = rng.choice(list(FAULTS.values()))[0]().wrap(lambda _: rng.choice([3, 12]))
    return [json.loads(json.dumps(job.content(rank))) for rank in job.entries]


def fuzz(seed, folder):
    rng = random.Random(seed)
    contents = originals(rng)
    for _ in range(rng.randint(1, 8)):
        if content := rng.choice(contents):
            spoil(content, rng)
    folder.mkdir()
    for rank, content in enumerate(contents):
        data = rng.choice([json.dumps(content).encode(), pickle.dumps(content, rng.randint(2, 5))])
        (folder / f"rank_{rank}").write_bytes(scramble(data, rng) if rng.random() < 0.1 else data)
    try:
        result = dryrank.import_dumps(folder, scenario=(scenario := folder / "made.yaml"))
    except dryrank.InputError as error:
        return str(error).startswith("found no Flight Recorder dump")
    json.dumps(result.to_dict(), allow_nan=False)
    if [finding.code for finding in result.findings] == ["inconclusive-log"]:
        return not scenario.exists()  # all that is left is text
    trials.trial_of_scenario(str(scenario), trials.RunSettings())
    return all(finding.code != "unexplained" for finding in result.findings)


@pytest.mark.parametrize(
    "seeds", [[*range(40), 1655], pytest.param(range(40, 5000), marks=pytest.mark.slow)]
)
def test_spoilt_dumps_give_a_result_and_a_valid_scenario_or_a_clear_error(seeds, tmp_path):
    for seed in seeds:
        assert fuzz(seed, tmp_path / str(seed)), seed


def test_the_terminal_names_each_of_several_damaged_dumps(tmp_path):
    Job(12).call().save(tmp_path)
    for rank in range(8):
        (tmp_path / f"trace_{rank}").write_bytes(b"")
    printed = str(dryrank.import_dumps(tmp_path))
    assert all(f"trace_{rank} was left" in " ".join(printed.split()) for rank in range(8))


def test_a_scenario_overwrites_no_dump_and_no_other_output(command, tmp_path):
    folder, both = Job(3).call().save(tmp_path / "dumps"), tmp_path / "out"
    (damaged := folder / "trace_1").write_bytes(b"\x80\x02}")
    assert command("import", folder, "-o", damaged)[0] == 2
    with pytest.raises(InputError, match="would overwrite the input"):
        dryrank.import_dumps(folder, scenario=damaged)
    assert damaged.read_bytes() == b"\x80\x02}"
    status, _, said = command("import", folder, "-o", both, "--json", both)
    assert (status, "-o would overwrite the file of --json" in said) == (2, True)
