"""What pytest reports of a marked test."""

import shlex
from xml.etree import ElementTree

import pytest

from tests.sessions import run_pytest

ASSERTION = """
    def check(values):
        assert values == {"a": 0, "b": 0}

    def test_it(rank):
        print("I am", rank == 0)
        logging.warning("on %d", rank)
        time.sleep(2 - rank)
        check({"a": 0, "b": rank})
        dist.barrier()
"""


def test_an_assertion_is_shown_once_for_the_rank_that_failed_first(session, isolation, tmp_path):
    ran = session(ASSERTION, "--junitxml=junit.xml", isolation=isolation)
    text = ran.text("test_it")
    assert text.count("{'b': 2} != {'b': 0}") == 1
    assert "values = {'a': 0, 'b': 2}" in text
    assert ">       check({" in text
    assert text.endswith(
        "rank 2 failed first, as shown above\n"
        "  rank 0  was left waiting in barrier #1 on the default group\n"
        "          test_inner.py:12   dist.barrier()\n"
        "  rank 1  failed at the same line\n\n"
        "Reproduce: pytest test_inner.py::test_it --dryrank-seed=0"
    )
    assert "Connection closed" not in ran.out
    sections = dict(ran.reports["test_it"].sections)
    assert sections["Captured stdout call (rank 0)"] == "I am True\n"
    assert sections["Captured stdout call (ranks 1-2)"] == "I am False\n"
    assert sections["Captured log call (rank 1)"].endswith("test_inner.py:9 on 1")
    assert ElementTree.parse(tmp_path / "junit.xml").find(".//failure").text == text


@pytest.mark.parametrize("style", ["--tb=short", "--showlocals"])
def test_both_hosts_give_the_same_report(session, style):
    source = """
        class Odd(Exception):
            def __init__(self, a, b):
                super().__init__(f"{a} and {b}")

        def helper(number):
            __tracebackhide__ = True
            raise Odd(number, 2)

        def test_it(rank):
            tensor = torch.ones(1)
            try:
                {}[rank]
            except KeyError:
                helper(rank)
    """

    def lines(isolation):
        text = session(source, style, isolation=isolation).text("test_it")
        return [line for line in text.splitlines() if line.strip(" ^~")]

    assert lines("thread") == lines("process")


def test_a_hang_gives_the_diagnosis_and_a_command_that_repeats_it(session, isolation):
    ran = session(
        """
        @pytest.mark.parametrize("name", ["a b"])
        @pytest.mark.ranks(seeds=[7])
        def test_it(rank, name):
            if rank:
                dist.barrier()
        """,
        isolation=isolation,
    )
    text = ran.text("test_it[a b]")
    assert text.startswith("hang: rank 0 finished while ranks 1-2 wait for it in barrier #1")
    assert "test_inner.py:8   dist.barrier()" in text
    program, *arguments = shlex.split(text.partition("Reproduce: ")[2])
    assert (program, arguments[1]) == ("pytest", "--dryrank-seed=7")
    assert run_pytest(*arguments).text("test_it[a b]") == text


OUTCOMES = """
    @pytest.fixture
    def meeting_at_the_end(rank):
        yield
        dist.barrier()

    @pytest.fixture
    def bad_ending(rank):
        yield
        assert rank != 1

    def test_one_skips(rank, meeting_at_the_end):
        if rank == 1:
            pytest.importorskip("no_such_module")
        dist.all_reduce(torch.ones(1))

    def test_one_xfails(rank):
        if rank == 1:
            pytest.xfail("known")
        with pytest.raises(ValueError):
            dist.barrier()

    @pytest.mark.xfail(raises=KeyError, strict=True)
    def test_xfail_sees_the_ranks_exception(rank):
        {0: 0, 1: 1}[rank]
        dist.barrier()

    def test_one_fails(rank):
        if rank == 2:
            pytest.fail("on purpose", pytrace=False)
        dist.barrier()

    def test_a_skip_hides_no_assertion(rank):
        if rank == 0:
            pytest.skip()
        assert rank == 1

    def test_a_skip_hides_no_deadlock(rank):
        if rank == 0:
            pytest.skip()
        dist.recv(torch.ones(1), 3 - rank)

    def test_a_skip_hides_no_death(rank):
        pytest.skip() if rank == 0 else os._exit(3)

    def test_teardown_hides_no_assertion(rank, meeting_at_the_end):
        assert rank != 2
        dist.all_reduce(torch.ones(1))

    def test_an_exit_is_no_pass(rank):
        raise SystemExit

    def test_teardown_fails(bad_ending): ...

    class Case(unittest.TestCase):
        def test_case_skips(self):
            self.skipTest("not now") if dist.get_rank() else dist.barrier()

        def test_case_fails(self):
            with self.subTest():
                self.assertEqual(dist.get_rank() // 2, 0)
"""
FAILURES = {
    "test_one_fails": "on purpose",
    "test_a_skip_hides_no_assertion": "assert 2 == 1",
    "test_a_skip_hides_no_deadlock": "[deadlock]",
    "test_a_skip_hides_no_death": "os._exit(3)",
    "test_teardown_hides_no_assertion": "assert 2 != 2",
    "test_an_exit_is_no_pass": "called sys.exit",
    "test_teardown_fails": "assert 1 != 1",
    "test_case_fails": "AssertionError: 1 != 0",
}


def test_skips_and_failures_on_some_ranks(session, isolation):
    ran = session(OUTCOMES, isolation=isolation)
    assert ran.outcomes == dict.fromkeys(FAILURES, "failed") | {
        "test_one_skips": "skipped",
        "test_case_skips": "skipped",
        "test_one_xfails": "xfailed",
        "test_xfail_sees_the_ranks_exception": "xfailed",
    }
    assert {name for name, text in FAILURES.items() if text not in ran.text(name)} == set()
    file, line, reason = ran.reports["test_one_skips"].longrepr
    assert (file[-13:], line, "no_such_module" in reason) == ("test_inner.py", 16, True)


def test_findings_and_the_ranks_own_warnings_reach_pytest(session, isolation):
    source = """
        def test_it(rank):
            warnings.warn("careful", FutureWarning)
            dist.all_reduce(torch.ones([2, 3] if rank else [3, 2]))
    """
    ran = session(source, isolation=isolation)
    assert ran.outcomes == {"test_it": "passed"}
    found = [(it.category.__name__, it.lineno) for it in ran.warnings]
    assert found == [("FutureWarning", 5), ("FindingWarning", 6)]
    assert "[shape-differs]" in str(ran.warnings[1].message)
    strict = session(source, "-Werror::dryrank.FindingWarning")
    assert strict.text("test_it").startswith("FindingWarning: ")


def test_output_is_shown_as_it_comes_without_capture(session, isolation):
    source = "def test_it(rank):\n    time.sleep(-rank % 3)\n    print('from', rank)"
    ran = session(source, "-s", isolation=isolation)
    assert "from 0\nfrom 2\nfrom 1\n" in ran.out
    assert ran.reports["test_it"].sections == []


def test_a_tensor_that_cannot_be_copied_is_refused(session):
    ran = session("""
        @pytest.fixture
        def loss():
            return torch.ones(1, requires_grad=True) * 2

        def test_it(loss): ...
    """)
    assert "`loss` holds tensors, and cannot be copied for each rank" in ran.text("test_it")


def test_a_run_as_a_whole_can_be_judged(session):
    ran = session(
        """
        del pytestmark

        def test_it(dryrank_run):
            result = dryrank_run(lambda rank: rank or dist.barrier(), world=3, backend="gloo")
            assert (result.seed, result.outcome) == (5, "ok")
        """,
        "--dryrank-seed=5",
    )
    assert "assert (5, 'hang') == (5, 'ok')" in ran.text("test_it")
    assert "[left-early]" in ran.text("test_it")
