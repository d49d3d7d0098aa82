"""`pytest --dryrank`, on a suite that starts its own ranks."""

import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

SUITE = Path(__file__).with_name("suite") / "spawning_tests.py"
FAILURES = {
    "test_hang_under_spawn": ["ProcessRaisedException", "hang: rank 1 finished while ranks 0, 2"],
    "test_hang_that_nobody_looks_at": ["hang: rank 1 finished while ranks 0, 2", "total(rank)"],
    "test_result_that_never_comes": ["would wait for ever", "results.get()"],
    "test_a_pool_has_no_gpus": ["workers of a Pool or an executor are real"],
    "test_cut_short_from_outside": ["out of time"],
    "test_a_refusal_that_is_caught": ["enable_reconfigure", "[unsupported]"],
    "test_deadlock": ["timed out after", "[deadlock]", "dist.recv(torch.zeros(1), 1 - self.rank)"],
    "test_3_wrong": ["Exception in worker process", "assert 3 == 4"],
}


@pytest.fixture(scope="module")
def session(tmp_path_factory):
    report = tmp_path_factory.mktemp("spawning") / "junit.xml"
    options = ["--dryrank", "--tb=short", "-p", "no:cacheprovider", f"--junitxml={report}"]
    command = [sys.executable, "-m", "pytest", SUITE, *options]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    cases = ElementTree.parse(report).iter("testcase")
    return {case.get("name"): next(iter(case), None) for case in cases}, done.stdout


def test_what_should_pass_does_and_only_a_lack_of_gpus_skips(session):
    cases, printed = session
    others = {name: end.tag for name, end in cases.items() if end is not None}
    expected = dict.fromkeys(FAILURES, "failure") | {"test_with_too_few_gpus": "skipped"}
    assert (others, len(cases)) == (expected, 30), printed


@pytest.mark.parametrize("name", FAILURES)
def test_a_failure_comes_with_its_diagnosis(session, name):
    text = session[0][name].text
    assert [part for part in FAILURES[name] if part not in text] == [], text


def test_ranks_that_end_because_their_test_was_cut_short_are_not_blamed(session):
    assert "SIGKILL" not in session[0]["test_cut_short_from_outside"].text


def test_a_finding_that_a_passing_test_missed_is_a_warning(session):
    warned = session[1].partition("warnings summary")[2]
    assert warned.count("FindingWarning") == 1
    assert "race: ranks 0-1 write the output of all_reduce" in warned
