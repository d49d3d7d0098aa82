"""Finding mismatched all-to-all splits, although dumps hold only each rank's totals."""

from __future__ import annotations

from emulator.diagnosis import wording
from emulator.diagnosis.diagnose import Diagnosis
from emulator.diagnosis.findings import Finding, fold, minority
from emulator.incidents.to_trace import ImportedJob
from emulator.model.operations import OPERATIONS
from emulator.model.trace.calls import Call


def with_uneven_splits(imported: ImportedJob, diagnosis: Diagnosis) -> Diagnosis:
    """Replaces `link-down` with `split-mismatch` if a stuck all-to-all's totals do not add up."""
    first = next(iter(diagnosis.findings), None)
    if first is None or first.code != "link-down":
        return diagnosis
    waits = (failure.wait for failure in imported.trace.failures)
    call = next(wait.subject for wait in waits if wait.rank in first.culprits)
    if not isinstance(call, Call) or not OPERATIONS[call.signature.kind].has_splits:
        return diagnosis
    surpluses = {
        rank: log.dump.operations[row].surplus
        for rank, log in imported.pgs[call.group].collectives.items()
        if (row := log.find(call.seq)) is not None
    }
    if len(surpluses) < len(call.group.members) or not (total := sum(surpluses.values())):
        return diagnosis
    blame = minority([surpluses])
    finding = Finding(
        "split-mismatch",
        f"{wording.with_subject(surpluses, 'send[s]')} {_describe_surplus(total)}, in "
        f"{wording.place(call)}{wording.doubt_clause(blame)}",
        fold(
            (rank, f"send[s] {_describe_surplus(surplus)}", call.site)
            for rank, surplus in surpluses.items()
        ),
        "Each output split must equal the peer's input split. Exchange the sizes first.",
        blame.culprits,
        call.posted,
    )
    return Diagnosis("mismatch", finding.culprits, [finding, *diagnosis.findings[1:]], [])


def _describe_surplus(surplus: int) -> str:
    if not surplus:
        return "as many elements as are expected"
    direction = "more" if surplus > 0 else "fewer"
    return f"{wording.count(abs(surplus), 'element')} {direction} than expected"
