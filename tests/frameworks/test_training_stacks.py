"""Training stacks on virtual GPUs, with their default settings but for size.

Each has clean runs, and a planted bug. `make test-frameworks` installs them.
"""

import importlib.util
import json
import math
import re
from pathlib import Path
from typing import NamedTuple

import pytest

from tests.frameworks.assets import write_assets

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("warm")]

PROGRAMS = Path(__file__).with_name("programs")
TITAN_SIZES = (
    "--training.steps 3 --training.seq_len 16 --training.local_batch_size 2 --metrics.log_freq 1 "
    "--metrics.disable_color_printing"
)
TITAN = f"-m torchtitan.train {TITAN_SIZES}"
SAVING = "--checkpoint.enable --checkpoint.interval 1 --checkpoint.async_mode"


class Run(NamedTuple):
    result: dict
    diagnosis: str

    @property
    def losses(self):
        """Those of the last rank, which has the last stage of a pipeline."""
        return [
            float(it)
            for it in re.findall(
                r"loss:? +(-?[\d.]+\S*|nan|inf)", self.result["ranks"][-1]["stdout"]
            )
        ]

    @property
    def operations(self):
        return {call["kind"] for call in self.result["trace"]["calls"]}

    def assert_clean(self):
        assert (self.result["outcome"], self.result["findings"]) == ("ok", []), self.diagnosis
        assert self.losses
        assert all(map(math.isfinite, self.losses))

    def assert_names(self, code, *phrases):
        assert [each["code"] for each in self.result["findings"]][:1] == [code], self.diagnosis
        for phrase in phrases:
            assert phrase in " ".join(self.diagnosis.split()), self.diagnosis


@pytest.fixture
def run(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def call(package, ranks, line):
        if importlib.util.find_spec(package) is None:
            pytest.skip(f"{package} is not installed")
        if package in ("torchtitan", "trl"):
            write_assets(tmp_path)
        words = [PROGRAMS / it if it.endswith(".py") else it for it in line.split()]
        *_, said = command("run", "-n", ranks, "--json", "result.json", *words)
        return Run(json.loads(Path("result.json").read_text()), said)

    return call


@pytest.mark.parametrize(
    ("options", "operation"),
    [
        pytest.param("", "reduce_scatter", id="fsdp2"),
        pytest.param("--parallelism.tensor_parallel_degree 2", "reduce_scatter", id="tp"),
        pytest.param("--parallelism.pipeline_parallel_degree 2", "recv", id="pp"),
        pytest.param("--parallelism.context_parallel_degree 2", "all_gather", id="cp"),
        pytest.param(
            "--model.name deepseek_v3 --parallelism.expert_parallel_degree 2", "all_to_all", id="ep"
        ),
    ],
)
def test_torchtitans_debug_models_learn(run, options, operation):
    (job := run("torchtitan", 2, f"{TITAN} {options}")).assert_clean()
    assert job.losses[2] < job.losses[0]
    assert operation in job.operations


@pytest.mark.parametrize("mode", ["async", "async_with_pinned_mem"])
def test_torchtitan_resumes_from_an_asynchronous_checkpoint(run, mode):
    line = f"{TITAN} --debug.seed 0 {SAVING} {mode}"
    (whole := run("torchtitan", 2, line)).assert_clean()
    (resumed := run("torchtitan", 2, f"{line} --checkpoint.load_step 1")).assert_clean()
    assert resumed.losses == whole.losses[1:]


def test_a_layer_that_one_rank_of_torchtitan_skips_is_named(run):
    run("torchtitan", 2, f"torchtitan_job.py {TITAN_SIZES}").assert_names(
        "size-mismatch",
        "called by FSDP in torchtitan (step 2, layers.4)",
        "Rank 1 has no gradient for layers.4.feed_forward.w1.weight",
    )


def test_megatron_learns_with_tensor_and_pipeline_parallelism_and_loads_what_it_saved(run):
    (job := run("megatron", 4, "megatron_job.py 2 2 checkpoint")).assert_clean()
    assert job.losses[2] < job.losses[0]
    assert {"all_reduce", "send", "recv"} <= job.operations


def test_a_stage_of_megatron_with_one_micro_batch_more_is_named(run):
    run("megatron", 2, "megatron_job.py 1 2 bug").assert_names(
        "deadlock", "called by megatron (step 2)", "p2p_communication.py"
    )


def test_deepspeeds_stages_agree_and_repeat_an_epoch_from_a_checkpoint(run):
    jobs = [run("deepspeed", 2, f"deepspeed_job.py {stage}") for stage in (1, 2, 3)]
    for job in jobs:
        job.assert_clean()
        assert job.losses[12:] == job.losses[6:12]
        assert job.losses == pytest.approx(jobs[0].losses, rel=1e-3)
        assert sum(job.losses[6:12]) < sum(job.losses[:6])
    assert "reduce_scatter" in jobs[2].operations


def test_a_checkpoint_that_only_one_rank_of_deepspeed_saves_is_named(run):
    run("deepspeed", 2, "deepspeed_job.py 2 bug").assert_names(
        "deadlock", "called by deepspeed (step 7)", 'engine.save_checkpoint("checkpoints")'
    )


@pytest.mark.parametrize("arguments", ["sft moe", "dpo dense", "grpo dense"])
def test_trls_trainers_take_their_steps(run, arguments):
    (job := run("trl", 2, f"trl_job.py {arguments}")).assert_clean()
    assert len(job.losses) == 3
    assert "all_reduce" in job.operations


def test_an_evaluation_on_only_one_rank_of_trl_is_named(run):
    run("trl", 2, "trl_job.py sft moe bug").assert_names(
        "left-early", "called by accelerate (after step 3)", "trainer.evaluate()"
    )


def test_fsdp_over_tensor_parallelism_has_the_losses_of_one_gpu(run):
    (job := run("torch", 4, "fsdp_tp_job.py")).assert_clean()  # the program compares them
    assert len(job.losses) == 3


def test_a_weight_that_only_one_rank_gathers_is_named(run):
    run("torch", 4, "fsdp_tp_job.py bug").assert_names(
        "deadlock", "called by DTensor", "after step 3", "full_tensor()"
    )
