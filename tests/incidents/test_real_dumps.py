import json
import pickle
import subprocess
import sys

import pytest

import dryrank
from tests.incidents.jobs import HEALTHY, verdict
from tests.incidents.real_runs import CASES, KEPT, folder_name, record

SAMPLE = KEPT / "sample"
SAMPLES_VERDICT = ("mismatch", ["kind-mismatch"], [2])


def test_the_sample_blames_rank_2_as_json():
    result = dryrank.import_dumps(sorted(SAMPLE.glob("rank_?.json")))
    assert (verdict(result), result.mode, result.confidence) == (
        SAMPLES_VERDICT,
        "imported",
        "high",
    )


def test_the_sample_blames_rank_2_as_pickles_and_gives_its_line(tmp_path):
    for rank in range(3):
        content = json.loads((SAMPLE / f"rank_{rank}.pickle_form.json").read_text())
        (tmp_path / f"rank_{rank}").write_bytes(pickle.dumps(content, protocol=2))
    result = dryrank.import_dumps(tmp_path)
    assert verdict(result) == SAMPLES_VERDICT
    assert result.findings[0].locations[0] == dryrank.Location(2, "mismatch.py", 9)


def test_of_both_forms_in_one_folder_the_one_with_stacks_counts():
    result = dryrank.import_dumps(SAMPLE)
    assert (verdict(result), result.count()) == (SAMPLES_VERDICT, 11)
    assert result.findings[0].locations


@pytest.mark.parametrize("is_fresh", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("is_fixed", [False, True])
@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_dumps_of_real_gloo_give_the_cases_diagnosis(case, is_fixed, is_fresh, tmp_path):
    folder = tmp_path if is_fresh else KEPT / folder_name(case, is_fixed)
    if is_fresh:
        record(case, is_fixed, folder)
    assert len(list(folder.iterdir())) == case["world"]
    result = dryrank.import_dumps(folder)
    if is_fixed:
        assert verdict(result) == HEALTHY
        return
    (finding,) = result.findings
    assert result.outcome == case["outcome"]
    assert result.culprits == (case["culprits"] or [0, 1])
    lines = {it.line for it in finding.locations if it.file.endswith(f"{case['name']}.py")}
    assert lines >= set(case["lines"])


def test_the_command_writes_its_files_and_exits_by_the_outcome(command, tmp_path):
    files = {flag: tmp_path / f"made{flag}" for flag in ("-o", "--json", "--html", "--perfetto")}
    status, printed, _ = command("import", SAMPLE, *(word for it in files.items() for word in it))
    assert (status, printed.partition(":")[0]) == (1, "mismatch")
    assert "confidence is high" in printed
    saved = json.loads(files["--json"].read_text())
    assert (saved["mode"], saved["culprits"], saved["confidence"]) == ("imported", [2], "high")
    assert all(b"broadcast" in file.read_bytes() for file in files.values())
    assert command("report", files["--json"])[1] == printed
    status, printed, _ = command("import", KEPT / "metric_on_rank0_fixed")
    assert (status, printed.splitlines()[-1]) == (
        0,
        "ok: the dumps show no fault in a job of 3 ranks",
    )


def test_the_command_ignores_codes_that_commas_separate(command):
    status, printed, _ = command("import", SAMPLE, "--ignore", "stalled,kind-mismatch")
    assert status != 2
    assert printed == command("import", SAMPLE, "--ignore=stalled", "--ignore=kind-mismatch")[1]
    assert printed != command("import", SAMPLE)[1]


def test_bad_input_is_status_2_with_its_cause(command, tmp_path):
    (tmp_path / "notes.bin").write_bytes(b"no\0text")
    (dump := tmp_path / "copy" / "rank_0").parent.mkdir()
    for arguments, cause in [
        ([tmp_path / "nowhere"], "nowhere: No such file"),
        ([tmp_path], "notes.bin was left out"),
        ([SAMPLE, "-o", tmp_path / "no/folder.yaml"], "there is no folder"),
    ]:
        status, _, said = command("import", *arguments)
        assert status == 2
        assert cause in said
    dump.write_bytes(data := (SAMPLE / "rank_0.json").read_bytes())
    assert command("import", dump, "--json", dump)[0] == 2
    assert dump.read_bytes() == data


def test_importing_needs_no_torch(tmp_path):
    program = (
        "import sys, dryrank; dryrank.import_dumps(sys.argv[1], scenario=sys.argv[2]).to_dict();"
        "assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", program, SAMPLE, tmp_path / "made.yaml"], check=True)
