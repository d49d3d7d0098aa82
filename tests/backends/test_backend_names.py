"""NCCL's other names, wherever dryrank takes a backend."""

import random

import pytest
import torch
import torch.distributed as dist

import dryrank
from tests.running import values
from tests.steps.comparing import both_ways
from tests.steps.programs import Writer
from tests.torch_versions import NAMES

every_name = pytest.mark.parametrize("name", ["nccl2", "nccl-lazy", "nccl-legacy"])


def total(rank):
    tensor = torch.ones(1, device="cuda")
    dist.all_reduce(tensor)
    return dist.get_backend(), tensor.item()


@every_name
def test_a_function_runs_on_a_name_that_torch_has(name):
    if name in NAMES:
        assert values(total, backend=name) == [(name, 2)] * 2
    else:
        with pytest.raises(dryrank.InputError, match=f"has no backend '{name}'"):
            dryrank.run(total, 2, backend=name)


@every_name
def test_a_scenario_does_too_and_its_error_names_the_line(name, script, command):
    path = script(f"world: 2\nbackend: {name}\nsteps: [all_reduce]\n", "named.yaml")
    status, _, error = command("run", path)
    assert status == (0 if name in NAMES else 2)
    assert ("named.yaml:2" in error and f"has no backend '{name}'" in error) == (name not in NAMES)


@every_name
def test_the_option_puts_a_script_for_the_cpu_on_it(name, script, command, warm):
    path = script("""
        import torch, torch.distributed as dist
        dist.init_process_group("gloo")
        dist.all_reduce(value := torch.ones(1))
        print(dist.get_backend(), value.item())
    """)
    status, output, error = command("run", "-n", 2, "--backend", name, path)
    if name in NAMES:
        assert (status, output.count(f"{name} 2.0")) == (0, 2)
    else:
        assert (status, f"has no backend '{name}'" in error) == (2, True)


@pytest.mark.parametrize("name", sorted(NAMES))
def test_shapes_give_the_result_that_data_gives_under_each_name(name):
    written = (Writer(random.Random(seed)).scenario() for seed in range(20))
    scenarios = [it | {"backend": name} for it in written if it["backend"] == "nccl"]
    results = [both for it in scenarios if (both := both_ways(it))]
    assert [on_shapes for on_shapes, _ in results] == [with_data for _, with_data in results]
