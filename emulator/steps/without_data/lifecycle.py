"""A rank without data, as one generator from its start to its exit."""

from __future__ import annotations

import linecache
from collections.abc import Callable

from emulator.client.blocking import Blocking
from emulator.client.pending_ops import finish_collectives
from emulator.comm.protocol import Exit, Note
from emulator.model.source import CallSite, ErrorInfo
from emulator.model.tracebacks import Traceback, TracebackEntry
from emulator.steps.without_data.interpreter import SpecInterpreter
from emulator.steps.without_data.shared import SharedRun


def run_without_data(run: SharedRun, index: int, record: Callable[[Note], None]) -> Blocking[None]:
    yield Exit()  # the host drops this request, and the first reply starts the rank
    interpreter = SpecInterpreter(run, index, record)
    try:
        if interpreter.faults:
            yield from interpreter.faults.at_start()
        yield from interpreter.init_world(0)
        yield from interpreter.run()
        yield from _finish(interpreter)
    except (Exception, KeyboardInterrupt) as error:
        if not error.args:  # a fault's error has a message, and a real Ctrl-C has none
            raise
        last = Exit(_describe(error, interpreter.client.location))
    else:
        last = Exit()
    yield last


def _finish(interpreter: SpecInterpreter) -> Blocking[None]:
    client, faults = interpreter.client, interpreter.faults
    client.location = CallSite()
    interpreter.free([work for _, work in interpreter.in_flight])
    if faults:
        yield from faults.finish()
    yield from finish_collectives(client)


def _describe(raised: BaseException, site: CallSite) -> ErrorInfo:
    """The traceback shows the step's line, as it does for a rank with data."""
    cause = getattr(raised, "dryrank_cause", None) or str(raised)
    error = ErrorInfo(type(raised).__name__, str(raised), site.frames, (cause,))
    has_frames = site.frames or site.api  # with data, torch's function would be a frame too
    entries = [TracebackEntry("Traceback (most recent call last):\n")] if has_frames else []
    for file, line, function in site.frames:
        place, source = (
            f'  File "{file}", line {line}, in {function}',
            linecache.getline(file, line),
        )
        entries.append(TracebackEntry(f"{place}\n    {source.strip()}\n", file))
    return error._replace(traceback=Traceback((*entries, TracebackEntry(f"{error}\n"))))
