"""`async_save` writes, on its thread, the checkpoint that it writes on real Gloo."""

import dataclasses

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.parallel import DistributedDataParallel as DDP

import dryrank
from dryrank.cli.commands.scenarios import HOME
from tests.oracle.test_training import network, sharded, train
from tests.running import run

WORLD, SAVES = 2, 2
SCENARIO = HOME / "restarts/async_save_cut_short.yaml"


def fsdp2(model):
    return sharded(model, init_device_mesh("cpu", (WORLD,)))


def train_while_saving(rank, wrap, threads, folder):
    saving, model = dist.new_group(), wrap(network())
    optimizer = torch.optim.Adam(model.parameters(), lr=0.05)
    losses = train(model, rank, 1, optimizer)
    for number in range(SAVES):
        state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
        writer = dcp.FileSystemWriter(folder / str(number), thread_count=threads)
        pending = dcp.async_save(state, storage_writer=writer, process_group=saving)
        losses += train(model, rank, 2, optimizer)  # which must not reach the checkpoint
        pending.result()
    return losses


def contents(folder):
    """.metadata has the checkpoint's path and a random id, so real runs differ in its bytes."""
    shards = {file.name: file.read_bytes() for file in folder.iterdir()}
    del shards[".metadata"]
    metadata = dataclasses.replace(dcp.FileSystemReader(folder).read_metadata(), storage_meta=None)
    dcp_to_torch_save(folder, whole := folder.with_suffix(".pt"))
    return shards, metadata, torch.load(whole)["model"]


@pytest.mark.filterwarnings("ignore:FSDP2-wrapped module")
@pytest.mark.parametrize(
    ("wrap", "threads"), [(DDP, 1), (fsdp2, 1), pytest.param(fsdp2, 2, marks=pytest.mark.slow)]
)
def test_the_checkpoint_equals_real_gloos(real_gloo, wrap, threads, tmp_path):
    losses = real_gloo(WORLD).call(train_while_saving, wrap, threads, tmp_path / "real")
    real = [contents(tmp_path / "real" / str(number)) for number in range(SAVES)]
    assert real[0][0] != real[1][0]
    for isolation, seed in (("thread", 0), ("process", 0), ("thread", 5)):
        folder = tmp_path / f"{isolation}{seed}"
        options = {"isolation": isolation, "seed": seed, "args": (wrap, threads, folder)}
        result = run(train_while_saving, WORLD, **options)
        assert (result.outcome, result.findings) == ("ok", []), str(result)
        assert (result.values, result.deterministic) == (losses, True)
        for number, (shards, metadata, weights) in enumerate(real):
            written = contents(folder / str(number))
            assert written[:2] == (shards, metadata)
            torch.testing.assert_close(written[2], weights, rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.usefixtures("warm")
def test_the_ready_scenario_agrees_with_real_gloo(command):
    status, out, _ = command("compare", SCENARIO)
    assert status == 0, out


@pytest.mark.slow
@pytest.mark.usefixtures("warm")
@pytest.mark.parametrize("takes_any_folder", [False, True])
def test_a_crash_in_a_save_is_survived_only_by_skipping_unfinished_folders(takes_any_folder):
    args = ["--steps", "1", *["--any-folder"] * takes_any_folder]
    options = {"args": args, "max_restarts": 1, "timeout": 10, "sweep": True}
    expect = {"ranks": {"all": {"stdout": "^weights: 2.0 2.0 4.0 4.0$"}}}
    swept = dryrank.explore(SCENARIO.with_name("async_saving.py"), WORLD, expect=expect, **options)
    survived = {point.fault: point.survived for point in swept.points}
    assert survived["crash: {rank: 1, before: all_reduce, nth: 1}"], str(swept)
    assert survived["crash: {rank: 1, before: gather, nth: 2}"] != takes_any_folder, str(swept)
    assert (swept.passed, swept.complete) == (not takes_any_folder, True), str(swept)
