"""A scenario says which backends it is for, and what it expects of each."""

import pytest

import dryrank
from dryrank.cli.main import main
from emulator.errors import InputError, Skipped
from tests.running import scenario

CRASH = """\
world: 2
timeout: 5s
steps: [all_reduce, all_reduce]
faults: [crash: {rank: 1, before: all_reduce, nth: 2}]
expect:
  culprits: [1]
  ranks:
    0: {error: Connection|Broken pipe}
  backends:
    NCCL:
      ranks:
        0: {error: %s}
"""


@pytest.mark.parametrize(("backend", "passes"), [("gloo", True), ("nccl", True), ("ucc", False)])
def test_a_backends_keys_replace_the_common_ones(backend, passes):
    assert scenario(CRASH % "SIGABRT", backend=backend).passed is passes


def test_the_common_keys_that_it_does_not_replace_still_hold():
    (unmet,) = scenario(CRASH.replace("[1]", "[0]") % "SIGABRT", backend="nccl").unmet
    assert "expect.culprits: the culprits are [1], not [0]" in unmet


def test_an_unmet_expectation_is_shown_at_the_backends_line(script):
    (unmet,) = dryrank.run(script(CRASH % "SIGSEGV", "crash.yaml"), backend="nccl").unmet
    assert "crash.yaml:12: expect.backends.NCCL.ranks.0.error" in unmet


@pytest.mark.parametrize(("listed", "used"), [("[ucc, gloo]", "gloo"), ("[ucc, nccl]", "ucc")])
def test_it_runs_on_gloo_or_else_on_its_first_backend(script, listed, used):
    script("import torch.distributed as d; d.init_process_group('nccl'); print(d.get_backend())")
    result = dryrank.run(script(f"{{world: 1, backends: {listed}, script: train.py}}", "s.yaml"))
    assert result.ranks[0].stdout == f"{used}\n"


def test_a_scripts_own_backend_chooses_what_is_expected(script):
    script("import torch.distributed as d; d.init_process_group('ucc'); d.barrier()")
    file = script("{world: 1, script: train.py, expect: {backends: {ucc: hang}}}", "s.yaml")
    assert dryrank.run(file).unmet == ["s.yaml:1: expect.backends.ucc: the outcome is ok, not hang"]


def test_another_backend_skips_it_and_says_why(script, capsys):
    script("{world: 2, backends: [nccl, ucc], steps: [barrier]}", "gpus.yaml")
    script("{world: 2, steps: [barrier]}", "any.yaml")
    reason = "it is for nccl and ucc, and not for gloo"
    with pytest.raises(Skipped, match=reason):
        dryrank.run("gpus.yaml", backend="gloo")
    assert main(["run", "--backend", "gloo", "."]) == 0
    assert f"gpus.yaml: {reason}" in capsys.readouterr().out
    for command in ("run", "compare", "explore"):
        assert main([command, "--backend", "gloo", "gpus.yaml"]) == 3
        assert reason in capsys.readouterr().err


@pytest.mark.parametrize(
    ("keys", "error"),
    [
        ("backends: []", "name at least one backend"),
        ("backends: [ncl]", "did you mean 'nccl'"),
        ("backends: ucc, backend: gloo", "backend: gloo is not among the scenario's `backends`"),
        ("backends: ucc, expect: {backends: {gloo: ok}}", "gloo is not among"),
        ("expect: {backends: {gloo: {backends: {}}}}", "unknown key 'backends'"),
    ],
)
def test_a_mistake_is_named(keys, error):
    with pytest.raises(InputError, match=error):
        scenario(f"{{world: 1, steps: [barrier], {keys}}}")
