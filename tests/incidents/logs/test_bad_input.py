"""Logs that are empty, damaged, huge or hostile."""

import gzip
import json
import random
import tracemalloc

import pytest

from emulator.incidents.logs import lines
from emulator.incidents.logs.reading import read_log
from emulator.incidents.logs.records import Evidence
from tests.incidents.logs.test_causes import CAUSES, NO_CAUSES
from tests.incidents.logs.writing import diagnose, timeouts, traceback, verdict


def test_a_log_with_nothing_of_interest_says_so(command, tmp_path):
    (log := tmp_path / "job.log").write_text("step 1 loss 2.3\nError rate: 0.1\n")
    status, printed, said = command("import", log, "-o", tmp_path / "made.yaml")
    assert status == 3
    assert "holds no timeout, error or failed rank" in printed
    assert "made.yaml was not written" in said


def test_no_output_replaces_a_log(command, tmp_path):
    (log := tmp_path / "job.json").write_text(text := timeouts([0, 1, 3]))
    assert command("import", tmp_path, "--json", log)[0] == 2
    assert log.read_text() == text


def test_outputs_beside_the_log_are_not_read_as_logs(command, tmp_path):
    (tmp_path / "job.log").write_text(timeouts([0, 1, 3]))
    outputs = (
        "-o",
        tmp_path / "a.yaml",
        "--json",
        tmp_path / "a.json",
        "--html",
        tmp_path / "a.html",
    )
    assert [command("import", tmp_path, *outputs)[0] for _ in range(2)] == [1, 1]


def test_a_damaged_file_is_named_and_its_ranks_are_not_called_silent(tmp_path):
    result = diagnose(tmp_path, {"a.log": timeouts([0, 1, 3]), "b.log.gz": "no gzip"})
    assert result.outcome == "undecided"
    assert "b.log.gz is damaged" in " ".join(result.notices)


def test_its_text_stays_text(command, tmp_path):
    message = "</script><img src=x> [bold]a[/] {x} \x1b]0;title\x07 \"': #"
    (log := tmp_path / "job.log").write_text(traceback(1, f"ValueError: {message}"))
    files = [tmp_path / name for name in ("made.yaml", "page.html", "result.json", "trace.json")]
    options = zip(("-o", "--html", "--json", "--perfetto"), files, strict=True)
    status, printed, _ = command("import", log, *(word for pair in options for word in pair))
    assert status == 1
    assert "[bold]a[/] {x}" in printed
    assert "\x1b" not in printed
    assert "<img src=x>" not in (page := files[1].read_text())
    assert "application/json" not in page.partition("<template")[0]  # a log has no timeline
    assert json.loads(files[2].read_text())["reproduce"].endswith("made.yaml")
    assert command("run", files[0])[0] == 0


def test_a_compressed_log_that_was_cut_off_is_read_as_far_as_it_goes(tmp_path):
    noise = random.Random(0).randbytes(200_000).hex("\n", 40)
    data = gzip.compress((timeouts([0, 1, 3]) + noise).encode())
    assert verdict(diagnose(tmp_path, {"job.log.gz": data[:-100]})) == ("stalled", [2])


def test_an_entry_may_lie_across_any_boundary_of_a_block(tmp_path):
    log = traceback(1, "KeyError: 'a'") + timeouts([0, 2, 3])
    for before in range(0, 400, 23):
        padded = "." * (lines.BLOCK - before - 1) + "\n" + log
        assert verdict(diagnose(tmp_path, padded)) == ("exception", [1])


@pytest.mark.parametrize("piece", ["x", "[rank1]:", 'File "a", line 1, in f\n', "[Rank 1] "])
def test_memory_does_not_grow_with_the_log(piece, tmp_path):
    def peak(blocks):
        (log := tmp_path / "job.log").write_text(piece * (blocks * lines.BLOCK // len(piece)))
        read = []
        tracemalloc.start()
        try:
            read_log(log, Evidence(), read.append)
            assert sum(read) == log.stat().st_size
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(12) < 1.5 * peak(3)


def mutated(text, chance):
    for _ in range(chance.randint(1, 12)):
        at, length = chance.randrange(len(text) + 1), chance.choice([0, 1, 30, 300])
        start = chance.randrange(len(text) + 1)
        new = ["", "\n", "\r", "0", "-1", "9" * 30, "\x1b[", "[rank3]:", "٣", text[start:][:200]]
        text = text[:at] + chance.choice(new) + text[at + length :]
    return text


def test_a_damaged_log_gives_a_report(tmp_path):
    chance = random.Random(0)
    logs = [log for log, _ in CAUSES.values() if len(log) < 20_000] + list(NO_CAUSES.values())
    for _ in range(300):
        log = "x" + mutated("".join(chance.sample(logs, chance.randint(1, 2))), chance)
        (made := tmp_path / "made.yaml").unlink(missing_ok=True)
        result = diagnose(tmp_path / "logs", log, scenario=made)
        assert (result.outcome == "undecided") == (not result.culprits) == (not made.exists())
        assert str(result).startswith(result.outcome)
