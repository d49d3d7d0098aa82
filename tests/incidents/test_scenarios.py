import pytest
from ruamel.yaml import YAML

import dryrank
from tests.incidents.jobs import FAULTS, HEALTHY, Job, mesh, pipeline, save_fault, verdict
from tests.incidents.real_runs import KEPT
from tests.incidents.test_exporting import analyze

pytestmark = pytest.mark.filterwarnings("ignore:barrier.*using the device")


def scenario_of(folder, tmp_path):
    result = dryrank.import_dumps(folder, scenario=(file := tmp_path / "made.yaml"))
    return result, file


@pytest.mark.parametrize("name", FAULTS)
def test_the_scenario_gives_the_same_diagnosis(name, tmp_path):
    imported, file = scenario_of(save_fault(name, tmp_path / "dumps"), tmp_path)
    emulated = dryrank.run(file)
    assert emulated.passed, f"{file.read_text()}\n{emulated}"
    emulated.save_dumps(tmp_path / "again")
    analyze(tmp_path / "again", "--allow-incomplete-ranks")
    if name == "all have come":
        assert emulated.outcome == imported.outcome
    else:
        assert verdict(emulated) == verdict(imported)


@pytest.mark.slow
@pytest.mark.usefixtures("warm")
@pytest.mark.parametrize("name", [name for name in FAULTS if "mesh" not in name])
def test_so_it_does_on_real_gloo(name, tmp_path):
    _, file = scenario_of(save_fault(name, tmp_path / "dumps"), tmp_path)
    result = dryrank.run(file, backend="gloo", hardware=True)
    assert result.passed, f"{file.read_text()}\n{result}"


@pytest.mark.parametrize("folder", sorted(KEPT.iterdir()), ids=lambda it: it.name)
def test_the_scenario_of_real_dumps_gives_the_same_diagnosis(folder, tmp_path):
    imported, file = scenario_of(folder, tmp_path)
    assert verdict(dryrank.run(file)) == verdict(imported)


def test_loops_are_folded_with_the_fault_in_their_last_round(tmp_path):
    job = Job(4)
    for _ in range(20):
        job.call("_all_gather_base", 8, times=6, line=3).call(size=2, line=9)
    job.call("_all_gather_base", 8, times=6, line=3).call(
        size=2, ranks=[0, 1, 2], done=False, line=9
    )
    made = YAML(typ="safe").load(scenario_of(job.save(tmp_path / "dumps"), tmp_path)[1])
    layers = {"repeat": 6, "steps": [{"all_gather": {"shape": [8]}}]}
    assert made["steps"] == [{"repeat": 21, "steps": [layers, {"all_reduce": {"shape": [2]}}]}]
    assert made["faults"] == [
        {"stall": {"rank": 3, "before": "all_reduce", "group": "default", "nth": 21}}
    ]
    assert made["expect"] == {"outcome": "hang", "culprits": [3]}


def test_a_large_job_becomes_a_short_scenario_on_a_mesh_without_data(tmp_path):
    job = mesh(20, 8, steps=2).call(
        size=64, group="t5", ranks=[40, 41, 42, 44, 45, 46, 47], done=False, line=10
    )
    imported, file = scenario_of(job.save(tmp_path / "dumps"), tmp_path)
    made = YAML(typ="safe").load(file)
    assert (list(made["mesh"].values()), made["data"]) == ([20, 8], False)
    assert len(file.read_text().splitlines()) < 25
    assert verdict(dryrank.run(file)) == verdict(imported) == ("hang", ["stalled"], [43])


def test_the_pipelines_of_a_mesh_are_written_once(tmp_path):
    job = Job(32, **{f"p{first}": range(first, 32, 8) for first in range(8)})
    for first in range(8):
        pipeline(job, 1, f"p{first}").ring(group=f"p{first}")
    _, file = scenario_of(job.save(tmp_path / "dumps"), tmp_path)
    result = dryrank.run(file)
    assert (verdict(result), result.count("send")) == (HEALTHY, 8 * (3 + 4))
    assert len(file.read_text().splitlines()) <= 30


@pytest.mark.parametrize("rounds", [1, 3])
def test_a_long_past_that_does_not_fold_is_cut_short(rounds, tmp_path):
    job = Job(3)
    for size in [*range(2, 150)] * rounds:
        job.call(size=size)
    job.entries[1].pop()
    for rank in (0, 2):
        job.entries[rank][-1].update(state="scheduled")
    imported, file = scenario_of(job.save(tmp_path / "dumps"), tmp_path)
    assert len(file.read_text().splitlines()) < 60
    assert verdict(dryrank.run(file)) == verdict(imported) == ("hang", ["stalled"], [1])
