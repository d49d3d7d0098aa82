from traceback import StackSummary, TracebackException

from dryrank.report.tracebacks import abridged
from emulator.model.tracebacks import Traceback
from tests.running import run

HEAD = "Traceback (most recent call last):\n"
LIBRARY = "/env/site-packages/torch/nn.py"


def frames(file, count):
    return [(file, n + 1, "f", f"call{n}()") for n in range(count)]


def printed(stack):
    return "".join(StackSummary.from_list(stack).format())


def raised(message, stack, cause=None):
    exception = TracebackException.from_exception(ValueError(message))
    exception.stack, exception.__cause__ = StackSummary.from_list(stack), cause
    return exception


def test_a_short_traceback_stays_whole():
    exception = raised("keys" + "\nkey" * 14, frames("train.py", 2))
    assert abridged(Traceback.of(exception)) == "".join(exception.format()).rstrip()


def test_frames_of_libraries_go_first_but_for_the_one_that_raised():
    own, library = frames("train.py", 3), frames(LIBRARY, 30)
    text = abridged(Traceback.of(raised("no", own + library)))
    assert text.split("  ... 25 more frames\n") == [
        HEAD + printed(own),
        printed(library[25:]) + "ValueError: no",
    ]


def test_each_exception_of_a_chain_keeps_its_message_and_last_frame():
    link = "\nThe above exception was the direct cause of the following exception:\n\n"
    one, other = frames("a.py", 20), frames("b.py", 20)
    text = abridged(Traceback.of(raised("b", other, cause=raised("a", one))))
    assert f"{printed(one[-1:])}ValueError: a\n{link}{HEAD}" in text
    assert text.endswith(f"{printed(other[-1:])}ValueError: b")
    assert len(text.splitlines()) <= 20


def test_a_traceback_that_a_message_quotes_keeps_the_programs_frame():
    dataset = frames("dataset.py", 1)
    quoted = printed(frames(LIBRARY, 9) + dataset + frames(LIBRARY, 9))
    message = f"Caught KeyError in a worker.\nOriginal {HEAD}{quoted}KeyError: 3"
    text = abridged(Traceback.of(raised(message, frames("train.py", 1))))
    assert printed(dataset) in text
    assert len(text.splitlines()) <= 20


def lists_every_rank(rank):
    raise ValueError("\n".join([str(list(range(5000))), *map(str, range(100))]))


def test_a_long_message_is_cut_in_the_report_and_whole_in_the_result():
    result = run(lists_every_rank, 1)
    assert len(str(result)) < 2500
    assert len(str(result).splitlines()) < 30
    assert "2500, 2501" in result.ranks[0].error.traceback
