import functools
import json

import pytest
from ruamel.yaml import YAML

import dryrank

TRUTH = {
    "gpu": "a100",
    "gpus_per_node": 2,
    "fit": {
        "launch": "9us",
        "local_bandwidth": "150GB/s",
        "network_latency": "11us",
        "network_bandwidth": "7GB/s",
    },
}
SIZES = [16**power for power in range(1, 8)] + [1 << 30]


def sweep(kind, nodes, cluster, sizes=SIZES, backend="nccl"):
    shares = 2 * nodes if kind == "all_gather" else 1
    steps = [{kind: {"bytes": size // shares}} for size in sizes]
    keys = {"backend": backend, "data": False, "steps": steps}
    return dryrank.run(keys, nodes=nodes, world=2 * nodes, cluster=cluster)


def times(*args, **kwargs):
    calls = sweep(*args, **kwargs).trace["calls"]
    return [call["ended"] - call["posted"] for call in calls if call["rank"] == 0]


@functools.cache
def log(kind="all_reduce", nodes=1, gpu="NVIDIA A100-SXM4-80GB", columns="     sum      -1"):
    """As nccl-tests would print it on a cluster whose constants are known."""
    ranks = 2 * nodes
    lines = [f"# Collective test starting: {kind}_perf", "# Using devices"]
    lines += [
        f"#  Rank {r:2} Group  0 Pid {40 + r} on host-{r // 2} device  {r % 2} [0x07] {gpu}"
        for r in range(ranks)
    ]
    for size, time in zip(SIZES, times(kind, nodes, TRUTH), strict=True):
        algbw = size / time / 1e9
        busbw = algbw * (ranks - 1) / ranks * (2 if kind == "all_reduce" else 1)
        half = f" {time * 1e6:8.2f} {algbw:7.2f} {busbw:7.2f}      0"
        lines.append(f"{size:12} {size // 4:13}     float{columns}{half}{half}")
    return "\n".join([*lines, "# Out of bounds values : 0 OK", ""])


def test_a_fit_to_two_logs_predicts_other_operations_on_more_nodes(command, script):
    script(log(), "one.log")
    script(log(nodes=4), "four.log")
    status, out, err = command("fit", "one.log", "four.log", "-o", "mine.yaml")
    assert (status, out) == (0, "")
    assert "On sizes left out of the fit" in err
    for kind in ("all_gather", "broadcast"):
        true, fitted = (times(kind, 8, it, [4096, 1 << 27]) for it in (TRUTH, "mine.yaml"))
        assert fitted == pytest.approx(true, rel=0.03)


def test_what_the_logs_do_not_show_is_left_out(command, script):
    script(log(gpu="NVIDIA RTX 9000"), "one.log")
    _, out, err = command("fit", "one.log")
    assert not [key for key in YAML(typ="safe").load(out)["fit"] if key.startswith("network")]
    assert "do not show network_latency, network_bandwidth" in err
    assert "The GPU is not known" in err


def with_prefix(text, prefix):
    return "".join(prefix + line for line in text.splitlines(keepends=True))


@pytest.mark.parametrize(
    "respell",
    [
        lambda text: with_prefix(text, "[1,0]<stdout>:"),
        lambda text: with_prefix(text, " 0: ").replace("\n", "\r\n"),
        lambda text: with_prefix(text, "2025-01-02T03:04:05.678Z "),
        lambda text: text.replace("0\n", "0\nhost-0:40:40 [0] NCCL INFO Connected all rings\n"),
        lambda text: text.replace("      -1", "").replace("      0", "  0e+00"),
        lambda text: text.replace("Group  0 ", "").partition("\n")[2],
        lambda text: text + text,
        lambda text: text.replace("      0", "      0     1.00     9.00     8.00     1.20"),
        lambda text: text.replace("      0", "    N/A     1.00     9.00     8.00     1.20"),
    ],
)
def test_a_log_reads_the_same_however_it_was_launched_and_printed(respell, command, script):
    text = log(nodes=2)
    script(text, "plain.log")
    script(respell(text), "other.log")
    assert command("fit", "other.log")[:2] == (0, command("fit", "plain.log")[1])


@pytest.mark.parametrize(
    ("spoil", "cause", "remedy"),
    [
        (lambda text: "", "bad.log: this holds no table", None),
        (
            lambda text: text.partition("\n")[2],
            "bad.log:6: say which",
            ["--collective", "allgather"],
        ),
        (
            lambda text: text.replace("Rank  1", "..."),
            "bad.log:7: not all the ranks",
            ["--cluster", "{nodes: 2, gpus_per_node: 2}"],
        ),
        (
            lambda text: text.replace("all_gather", "all_reduce"),
            "not that of all_reduce on 4",
            None,
        ),
        (lambda text: text.replace("Rank  2", "Rank  0"), "bad.log:5: rank 0 is on two", None),
        (lambda text: text.replace(".", ","), "bad.log:7: a number has a comma", None),
        (lambda text: text.replace("  1073741824", "   107374182"), "bad.log:14:", None),
    ],
)
def test_a_log_that_could_be_misread_is_refused(spoil, cause, remedy, command, script):
    script(spoil(log("all_gather", nodes=2, columns="    none      -1")), "bad.log")
    status, out, err = command("fit", "bad.log")
    assert (status, out) == (2, "")
    assert cause in err
    assert remedy is None or command("fit", "bad.log", *remedy)[0] == 0


def test_a_hardware_runs_result_is_fitted_in_real_time(command, script):
    fit = {"backend": "gloo", "network_latency": "300us", "network_bandwidth": "2GB/s"}
    result = sweep("all_reduce", 2, {"fit": fit}, backend="gloo").to_dict()
    script(json.dumps(result), "emulated.json")
    assert "this run was emulated" in command("fit", "emulated.json")[2]
    result["mode"] = "hardware"
    result["trace"] |= {"machines": 2, "time_scale": 0.5}
    script(json.dumps(result), "real.json")
    assert command("fit", "real.json", "-o", "mine.yaml")[0] == 0
    true, fitted = (
        times("all_reduce", 2, it, backend="gloo") for it in ({"fit": fit}, "mine.yaml")
    )
    assert fitted == pytest.approx([time / 2 for time in true], rel=0.05)


@pytest.mark.parametrize("name", ["nccl2", "ucc", "undefined"])
def test_a_real_group_of_any_other_name_is_fitted_as_nccl(command, script, name):
    result = sweep("all_reduce", 2, TRUTH).to_dict() | {"mode": "hardware"}
    result["trace"]["machines"] = 2
    script(json.dumps(result), "nccl.json")
    result["trace"]["groups"][0]["backend"] = name
    script(json.dumps(result), "other.json")
    status, fitted, _ = command("fit", "other.json")
    assert (status, "backend: nccl\n" in fitted) == (0, True)
    assert fitted == command("fit", "nccl.json")[1]


@pytest.mark.slow
def test_a_fit_to_real_gloo_gives_a_cluster_that_runs(command, script, tmp_path):
    steps = [{"all_reduce": {"bytes": size}} for size in (1 << 10, 1 << 22)]
    steps += [{"send": {"dst": 1, "ranks": 0}}, {"recv": {"src": 0, "ranks": 1}}]
    keys = {"world": 2, "steps": [{"repeat": 5, "steps": steps}]}
    dryrank.run(keys, hardware=True).save(tmp_path / "real.json")
    status, _, err = command("fit", "real.json", "-o", "mine.yaml")
    assert (status, "over 3 measured times" in err) == (0, True)
    assert (
        dryrank.run(keys, cluster="mine.yaml").virtual_seconds != dryrank.run(keys).virtual_seconds
    )


def test_a_fit_is_not_written_over_its_measurements(command, script, tmp_path):
    script(log(), "one.log")
    status, _, err = command("fit", "one.log", "-o", "./one.log")
    assert (status, (tmp_path / "one.log").read_text()) == (2, log())
    assert "would overwrite the input" in err


@pytest.mark.parametrize(
    ("times", "status", "said"),
    [([9000, 3, 900_000, 30], 0, "a poor fit"), (["1e+99"], 2, "odd.log:5: no operation takes")],
)
def test_times_that_no_cluster_gives_are_not_passed_off(command, script, times, status, said):
    rows = [f"{256**n} 1 float" + f" {time} 0 0 0" * 2 for n, time in enumerate(times)]
    script("\n".join([*log().splitlines()[:4], *rows]), "odd.log")
    ended, _, err = command("fit", "odd.log")
    assert ended == status
    assert said in err
