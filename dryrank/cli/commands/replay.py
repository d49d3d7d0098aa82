"""`dryrank replay`."""

from __future__ import annotations

import argparse
from pathlib import Path
from time import monotonic

from dryrank.cli import request
from dryrank.cli.commands.explore import write_outputs
from dryrank.cli.dumps import leave_dumps
from dryrank.cli.judgement import Judgement
from dryrank.cli.outputs import check_output_options, sparing_the_programs_files
from dryrank.cli.rank_output import echo_for, say_after_the_ranks
from dryrank.cli.suite import exit_status, standing_of
from dryrank.cli.terminal import ExitStatus
from dryrank.exploration import determinism
from dryrank.exploration import replay as replaying
from dryrank.exploration.replay_files import recording
from dryrank.files.outputs import files_read_by
from emulator.errors import InputError
from emulator.model.dates import read_start_time


def replay(parsed: argparse.Namespace) -> ExitStatus:
    if parsed.hardware and (parsed.save or parsed.twice):
        raise InputError("a real run does not repeat, so --save and --twice do not apply to it")
    saved, hardware = replaying.Replay(parsed.file), request.hardware_of(parsed)
    with saved.in_its_folder():
        subject = saved.harness(
            replaying.ReplayOverrides(start_time=read_start_time(parsed.start_time))
        )
        inputs = files_read_by(subject.trial)
    check_output_options(parsed, inputs)  # --save may replace the file that is replayed
    began = monotonic()
    with saved.in_its_folder():
        echo = echo_for(subject.trial)
        if hardware is not None:
            text = str(result := saved.run_on_hardware(subject, hardware, echo))
        else:
            replayed = saved.emulate(subject, echo)
            if parsed.twice:
                result = determinism.check_second_run(subject, replayed.runs[-1], replayed.result)
                replayed = replayed._replace(result=result)
            result, text = replayed.result, replaying.describe(replayed)
    with sparing_the_programs_files(parsed):
        if target := parsed.save and Path(parsed.save).resolve():
            with saved.in_its_folder():
                notes = recording.save(target, subject, replayed.runs, result)
            text += "".join(f"\n\nnote: {it}" for it in notes)
        say_after_the_ranks(text, result, echo)
        summary = result.unmet[0] if result.unmet else result.outcome
        judgement = Judgement(result.passed, summary, text, result.to_dict, result)
        write_outputs(parsed, parsed.file, judgement, monotonic() - began)
        leave_dumps(parsed, result)
    return exit_status(standing_of(result.passed, result))
