"""A log reads alike, however it was launched, collected and saved."""

import gzip
import itertools
import textwrap

import pytest

from tests.incidents.logs.writing import (
    OUT_OF_MEMORY,
    all_but,
    diagnose,
    timeout,
    traceback,
    verdict,
)

BAR = " 12%|█▏        | 120/1000 [01:00<07:20,  2.00it/s]"
JOBS = {
    "silent": ({rank: timeout(rank) for rank in all_but(8, 5)} | {5: ""}, ("stalled", [5])),
    "old": ({rank: timeout(rank, "2.0") for rank in all_but(8, 5)} | {5: ""}, ("stalled", [5])),
    "error": (
        {rank: timeout(rank) for rank in all_but(8, 5)} | {5: traceback(5, OUT_OF_MEMORY)},
        ("out-of-memory", [5]),
    ),
}


def each_line(form):
    def write(texts):
        """The ranks' lines are interleaved."""
        columns = [[form(rank, it) for it in text.splitlines()] for rank, text in texts.items()]
        return "".join(f"{it}\n" for row in itertools.zip_longest(*columns) for it in row if it)

    return write


def joined(texts):
    return "".join(texts.values())


def wrapped(texts):
    rows = (line[at : at + 80] for line in joined(texts).split("\n") for at in range(0, 400, 80))
    return "\n".join(filter(None, rows))


FORMS = {
    "srun --label": each_line(lambda rank, line: f"{rank:>2}: {line}"),
    "srun with a task for each node": each_line(lambda rank, line: f"{rank // 4}: {line}"),
    "mpirun": each_line(lambda rank, line: f"[1,{rank}]<stderr>:{line}"),
    "torchrun --tee": each_line(lambda rank, line: f"[default{rank % 4}]:{line}"),
    "pdsh": each_line(lambda rank, line: f"node-{rank // 4}: {line}"),
    "kubectl": each_line(
        lambda rank, line: f"[pod/worker-{rank // 4}/pytorch] 2026-01-02T03:04:05.123Z {line}"
    ),
    "containerd": each_line(lambda rank, line: f"2026-01-02T03:04:05.1+00:00 stderr F {line}"),
    "Ray": each_line(
        lambda rank, line: f"\x1b[36m(RayTrainWorker pid={90 + rank}, ip=10.0.0.2)\x1b[0m {line}"
    ),
    "an unknown prefix": each_line(lambda rank, line: f"<job 7> stderr >> {line}"),
    "colours": each_line(lambda rank, line: f"\x1b[1;31m{line}\x1b[0m"),
    "progress bars": each_line(lambda rank, line: f"\r{BAR}\r{BAR}{line}"),
    "quoted": lambda texts: f"It hangs:\n```\n{textwrap.indent(joined(texts), '> ')}```\nHelp!",
    "indented": lambda texts: textwrap.indent(joined(texts), "    "),
    "wrapped by a terminal": wrapped,
    "wrapped at words": lambda texts: "\n".join(
        textwrap.fill(line, 72) for line in joined(texts).split("\n")
    ),
    "on one line": lambda texts: joined(texts).replace("\n", " "),
    "CRLF": lambda texts: joined(texts).replace("\n", "\r\n"),
    "UTF-16": lambda texts: joined(texts).encode("utf-16"),
    "stray bytes": lambda texts: b"\xff\xc3 \x80\n" + joined(texts).encode(),
    "runs of zeros": lambda texts: joined(texts).replace("\n", "\n\0\0\0"),
    "gzip": lambda texts: {"job.log.gz": gzip.compress(joined(texts).encode())},
    "a file for each node": lambda texts: {
        f"node{node}.log": "".join(texts[rank] for rank in range(4 * node, 4 * node + 4))
        for node in range(2)
    },
    "torchrun --redirects": lambda texts: {
        f"attempt_0/{rank}/stderr.log": text for rank, text in texts.items()
    },
}


@pytest.mark.parametrize("job", JOBS)
@pytest.mark.parametrize("form", FORMS)
def test_a_form_reads_as_the_plain_log_does(form, job, tmp_path):
    texts, expected = JOBS[job]
    assert verdict(diagnose(tmp_path, FORMS[form](texts))) == expected


@pytest.mark.parametrize("name", ["rank_{}.log", "job-77_{}.err", "{}/stderr.log"])
def test_a_file_of_one_rank_gives_a_traceback_its_rank(name, tmp_path):
    texts = {rank: timeout(rank, "2.0") for rank in range(4)} | {2: traceback(None, OUT_OF_MEMORY)}
    logs = {name.format(rank): text for rank, text in texts.items()}
    assert verdict(diagnose(tmp_path, logs)) == ("out-of-memory", [2])


def test_a_nodes_number_is_not_taken_for_a_rank(tmp_path):
    logs = {
        "node0.log": "".join(timeout(rank, "2.0") for rank in range(4)),
        "node1.log": traceback(None, OUT_OF_MEMORY),
    }
    result = diagnose(tmp_path, logs)
    assert result.culprits == []
    assert "a rank raised OutOfMemoryError" in str(result)


@pytest.mark.parametrize("name", ["node{}.log", "node_rank{}.log", "attempt_0/{}/stderr.log"])
def test_a_files_number_needs_a_line_that_confirms_it(name, tmp_path):
    logs = {name.format(0): timeout(0, "2.0"), name.format(1): traceback(None, OUT_OF_MEMORY)}
    assert diagnose(tmp_path, logs).culprits == []


def test_labels_are_ranks_where_other_lines_show_that(tmp_path):
    texts = {rank: timeout(rank, "2.0") for rank in range(4)} | {2: traceback(None, OUT_OF_MEMORY)}
    assert verdict(diagnose(tmp_path, FORMS["srun --label"](texts))) == ("out-of-memory", [2])
