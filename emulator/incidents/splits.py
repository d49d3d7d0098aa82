"""Finding mismatched all-to-all splits, although dumps hold only each rank's totals."""

from __future__ import annotations

from emulator.diagnosis import wording
from emulator.diagnosis.checkers.mismatches import SPLITS_ADVICE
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
    entries = imported.pgs[call.group].collective(call.seq)
    surpluses = {entry.rank: entry.operation.surplus for entry in entries}
    if len(surpluses) < len(call.group.members) or not (total := sum(surpluses.values())):
        return diagnosis
    blame = minority([surpluses])
    sending = wording.with_subject(surpluses, _sends(total))
    message = f"{sending}, in {wording.place(call)}{blame.doubt}"
    rows = fold((rank, _sends(surplus), call.site) for rank, surplus in surpluses.items())
    finding = Finding("split-mismatch", message, rows, SPLITS_ADVICE, blame.culprits, call.posted)
    return Diagnosis("mismatch", finding.culprits, [finding, *diagnosis.findings[1:]], [])


def _sends(surplus: int) -> str:
    if not surplus:
        return "send[s] as many elements as are expected"
    direction = "more" if surplus > 0 else "fewer"
    return f"send[s] {wording.count(abs(surplus), 'element')} {direction} than expected"
