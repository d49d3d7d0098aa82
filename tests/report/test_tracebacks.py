from dryrank.report.tracebacks import abridged
from tests.running import run

HEAD = "Traceback (most recent call last):"


def frames(file, count):
    return [f'  File "{file}", line {n + 1}, in f\n    call{n}()' for n in range(count)]


def test_a_short_traceback_stays_whole():
    text = "\n".join([HEAD, *frames("train.py", 2), "ValueError: keys" + "\nkey" * 14])
    assert abridged(text) == text


def test_frames_of_libraries_go_first_but_for_the_one_that_raised():
    own, library = frames("train.py", 3), frames("/env/site-packages/torch/nn.py", 30)
    text = abridged("\n".join([HEAD, *own, *library, "ValueError: no"]))
    assert text.split("\n  ... 25 more frames\n") == [
        "\n".join([HEAD, *own]),
        "\n".join([*library[25:], "ValueError: no"]),
    ]


def test_each_exception_of_a_chain_keeps_its_message_and_last_frame():
    link = "\nThe above exception was the direct cause of the following exception:\n"
    one, other = ([HEAD, *frames(f"{name}.py", 20), f"{name}: no"] for name in ("A", "B"))
    text = abridged("\n".join([*one, link, *other]))
    assert "\n".join([*one[-2:], link, HEAD]) in text
    assert text.endswith("\n".join(other[-2:]))
    assert len(text.splitlines()) <= 20


def lists_every_rank(rank):
    raise ValueError("\n".join([str(list(range(5000))), *map(str, range(100))]))


def test_a_long_message_is_cut_in_the_report_and_whole_in_the_result():
    result = run(lists_every_rank, 1)
    assert len(str(result)) < 2500
    assert len(str(result).splitlines()) < 30
    assert "2500, 2501" in result.ranks[0].error.traceback
