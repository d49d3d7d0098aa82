"""`dryrank replay`."""

from __future__ import annotations

import argparse
from pathlib import Path
from time import monotonic

from dryrank.cli import outputs, run_options
from dryrank.cli.judgement import ScenarioRun, exit_status, judgement_of
from dryrank.cli.rank_output import echo_for, print_diagnosis
from dryrank.cli.terminal import ExitStatus
from dryrank.exploration.determinism import check_second_run
from dryrank.exploration.replay import Replay, describe
from dryrank.exploration.replay_files import recording
from dryrank.files.outputs import files_read_by
from emulator.errors import InputError
from emulator.model.dates import read_start_time


def execute(args: argparse.Namespace) -> ExitStatus:
    if args.hardware and (args.save or args.twice):
        raise InputError("a real run does not repeat, so --save and --twice do not apply to it")
    saved, hardware = Replay(args.file), run_options.hardware_of(args)
    with saved.in_its_folder():
        harness = saved.harness(start_time=read_start_time(args.start_time))
        inputs = files_read_by(harness.trial)
    outputs.check_output_options(args, inputs)  # --save may replace the file that is replayed
    began = monotonic()
    with saved.in_its_folder():
        echo = echo_for(harness.trial)
        if hardware is not None:
            text = str(result := saved.run_on_hardware(harness, hardware, echo))
        else:
            replayed = saved.emulate(harness, echo)
            if args.twice:
                result = check_second_run(harness, replayed.runs[-1], replayed.result)
                replayed = replayed._replace(result=result)
            result, text = replayed.result, describe(replayed)
    with outputs.renaming_taken_outputs(args):
        if target := args.save and Path(args.save).resolve():
            with saved.in_its_folder():
                notes = recording.save(target, harness, replayed.runs, result)
            text += "".join(f"\n\nnote: {note}" for note in notes)
        print_diagnosis(text, result, echo)
        summary = result.unmet[0] if result.unmet else result.outcome
        judgement = judgement_of(result)._replace(summary=summary, text=text)
        run = ScenarioRun.judged(args.file, args.file, judgement, began)
        outputs.write_result_files(args, judgement.build_file)
        outputs.write_junit(args, [run], "dryrank replay")
        outputs.write_recorder_dumps(args, result)
    return exit_status(run.status)
