"""Explains waits with no cycle: the chain ends at a rank that left, stalled or came late."""

from __future__ import annotations

import difflib
import re
from collections.abc import Collection

from emulator.diagnosis import wording
from emulator.diagnosis.checkers import connections
from emulator.diagnosis.checkers.memberships import NEW_GROUP_RULE, SPLIT_RULE
from emulator.diagnosis.checkers.messages import DROPPED_WORK, dropped_rows
from emulator.diagnosis.checkers.mismatches import advice_on_ddp
from emulator.diagnosis.findings import Blame, Finding, Row, fold, minority
from emulator.diagnosis.gradients import explain_by_the_model
from emulator.diagnosis.wait_graph import WaitGraph
from emulator.model.operations import POINT_TO_POINT
from emulator.model.source import CallSite
from emulator.model.trace.calls import Call
from emulator.model.trace.rendezvous import GroupJoin, KeyWait, StoreConnect
from emulator.model.trace.waits import NoProgress, RankWait, Status

# For each way of being stuck: the code, the words that follow the ranks, and the advice.
_STALLS = {
    NoProgress.OVERDUE: (
        "deadline",
        "[was|were] still running at the deadline of the hardware run",
        "If the run would have ended, raise --deadline or shorten it with --time-scale.",
    ),
    NoProgress.POLLING: (
        "endless-poll",
        "slept in a loop for over an hour, while nothing else happened",
        "Whatever the loop waits for, no rank is going to do it.",
    ),
    NoProgress.LOCKED: (
        "blocked-outside",
        "[is|are] blocked on a lock, a queue or the like that nobody releases",
        "Do not hold a lock across a collective, and feed a queue before waiting for its reader.",
    ),
}
_ABORTED = "This call was aborted on {}. An abort tells no peer, so every member must abort."


class AbsenceChecker:
    """Tries one cause after another on the graph's sinks, the ranks that wait for nobody."""

    def __init__(self, graph: WaitGraph) -> None:
        self._history = graph.history
        self._graph = graph
        sinks = graph.sinks()
        self._arrivals = graph.late_arrivals()
        self._late = [rank for rank in sinks if self._was_only_late(rank)]
        self._absent = sorted(set(sinks).difference(self._late))

    def explain(self) -> Finding | None:
        certain = self._frozen() or self._missing_rank() or self._left_early()
        if certain or self._history.trace.overdue:  # an overdue rank might have done anything
            return certain
        return (
            self._stalled(NoProgress.OVERDUE)
            or self._no_server()
            or self._key_never_set()
            or self._stalled(NoProgress.POLLING, NoProgress.LOCKED)
            or self._never_arrived()
            or self._slow_rank()
            or self._slow_operation()
        )

    def _was_only_late(self, rank: int) -> bool:
        wait = self._graph.waits.get(rank)
        subject = wait and wait.subject
        # A rank that gets its lock only because the holder has failed was not merely late.
        if rank in self._graph.failed or subject is NoProgress.LOCKED:
            return False
        if rank in self._history.removed:
            return False
        fatal = self._history.fatal_failure(rank)
        was_cut_short = fatal and (fatal.follows or fatal.closed_by is not None)
        # A rank that was killed might still have come, unless it was stuck itself.
        is_stuck = isinstance(subject, KeyWait) or subject is NoProgress.POLLING
        was_killed = self._history.trace.ends[rank].status is Status.KILLED and not is_stuck
        return rank in self._arrivals or bool(was_cut_short) or was_killed

    def _final_wait(self, rank: int) -> RankWait | None:
        end = self._history.trace.ends[rank]
        return end.wait if end.status is Status.STUCK else self._graph.waits.get(rank)

    def _waits_of(self, kind: type) -> list[RankWait]:
        waits = (self._final_wait(rank) for rank in self._absent)
        return [wait for wait in waits if wait and isinstance(wait.subject, kind)]

    def _other_waiters(self, named: Collection[int]) -> tuple[Row, ...]:
        """Returns rows for the waiting ranks that the finding does not already name."""
        waits, skipped = self._graph.waits, set(named)
        return wording.rows(waits[rank] for rank in self._graph.needs if rank not in skipped)

    def _finding(
        self, code: str, message: str, rows: tuple[Row, ...], advice: str, culprits: Collection[int]
    ) -> Finding:
        return Finding(code, message, rows, advice, tuple(sorted(culprits)), self._graph.time)

    def _held_up_by(self, ranks: list[int], what: str) -> str:
        """Returns the message that these ranks did `what` while others wait for them."""
        waits = [self._graph.waits[rank] for rank in self._graph.waiting_for(ranks)]
        return wording.with_subject(ranks, what) + _while_clause(waits, ranks)

    def _frozen(self) -> Finding | None:
        graph = self._graph
        ranks = [r for r in self._absent if r in graph.frozen and r in self._history.removed]
        if not ranks:
            return None
        rows = self._locations(ranks) + self._other_waiters(ranks)
        whose = "Its" if len(ranks) == 1 else "Their"
        advice = f"{whose} connections stay open, so only a timeout tells the others."
        return self._finding("stalled", self._held_up_by(ranks, "stalled"), rows, advice, ranks)

    def _missing_rank(self) -> Finding | None:
        world = self._history.trace.world
        oversized = [wait for wait in self._graph.involved_waits if _expected_ranks(wait) > world]
        if not oversized:
            return None
        size, ranks = _expected_ranks(oversized[0]), [wait.rank for wait in oversized]
        started = f"{wording.count(world, 'rank')} {wording.conjugate('[was|were]', world)} started"
        message = wording.with_subject(ranks, f"expect[s] a world of {size}, but only {started}")
        advice = f"Take the world size from WORLD_SIZE, or start {size} ranks."
        origins = fold(
            (wait.rank, "made the group at", wait.subject.made_at)
            for wait in oversized
            if isinstance(wait.subject, GroupJoin) and wait.subject.made_at
        )
        rows = origins + wording.rows(self._graph.failed.values())
        return self._finding("missing-rank", message, rows, advice, ranks)

    def _left_early(self) -> Finding | None:
        history, graph = self._history, self._graph
        gone = history.finished(rank for rank in self._absent if rank not in graph.failed)
        if not gone:
            return None
        waits = {rank: graph.waits[rank] for rank in graph.waiting_for(gone)}
        wait = next(iter(waits.values()))
        call = wait.subject if isinstance(wait.subject, Call) else None
        callers, misaligned, aborted = set(waits), tuple[Row, ...](), set[int]()
        explanation = None
        if call is not None and call.signature.kind not in POINT_TO_POINT:
            # Ranks that came later, or that finished a broadcast early, side with the waiters.
            arrived = history.round_of(call)
            callers |= arrived.keys()
            unfinished = [c for c in arrived.values() if c.error is not None or c.ended is None]
            waits = {c.rank: RankWait(c.rank, c, c.site, c.posted) for c in unfinished} | waits
            gone = history.finished(set(call.group.members) - callers) or gone
            # A rank's own abort ends its call with an error, although no wait of its fails.
            ended = (c for c in unfinished if c.error and c not in history.failed_subjects)
            aborted = {c.rank for c in ended}.intersection(gone)
            waits = {rank: wait for rank, wait in waits.items() if rank not in aborted}
            misaligned = history.misalignment_rows(call.group, call.seq)
            explanation = explain_by_the_model(history, list(arrived.values()), gone)
        # So does any rank that went on to wait for the missing ranks in another group.
        callers |= history.left_waiting_by(gone)
        blame = minority([callers, gone])
        left = fold(history.last_seen(rank, call.group if call else None) for rank in gone)
        dropped = dropped_rows(history, waits.values())
        message = f"{wording.ranks(gone)} finished{_while_clause(waits.values(), gone)}"
        rows = misaligned + wording.rows(waits.values()) + (dropped or left)
        rows += self._other_waiters(waits)
        advice = DROPPED_WORK if dropped else _advice_on_leaving(wait, left, bool(misaligned))
        if explanation:
            rows, advice = rows + explanation.rows, explanation.advice
        if aborted:
            advice = _ABORTED.format(wording.ranks(aborted))
        return self._finding("left-early", message + blame.doubt, rows, advice, blame.culprits)

    def _unanswered_store_wait(
        self, code: str, waits: list[RankWait], what: str, advice: str, known: tuple[int, ...] = ()
    ) -> Finding:
        """Unless the ranks that should have acted are `known`, the waiters are one side."""
        history, waiters = self._history, [wait.rank for wait in waits]
        rest = sorted(set(range(history.trace.world)).difference(waiters))
        blame = Blame(known, True) if known else minority([waiters, rest])
        rows = wording.rows(waits) + fold(map(history.last_seen, history.finished(rest)))
        rows += self._other_waiters(waiters)
        message = f"{wording.waiting(wording.first_alike(waits), waits[0])}, {what}{blame.doubt}"
        return self._finding(code, message, rows, advice, blame.culprits)

    def _no_server(self) -> Finding | None:
        waits = self._waits_of(StoreConnect)
        if not waits:
            return None
        port = self._history.trace.launcher_port
        advice = "One rank must open the TCPStore with is_master=True, and all on the same port."
        if port is not None:
            advice += (
                " Under torchrun, init_process_group never starts a server: it uses the "
                f"launcher's, on port {port}. Leave MASTER_PORT alone, or pass --master-port."
            )
        return self._unanswered_store_wait("no-store-server", waits, "which nobody starts", advice)

    def _key_never_set(self) -> Finding | None:
        waits = self._waits_of(KeyWait)
        if not waits:
            return None
        subject = waits[0].subject
        assert isinstance(subject, KeyWait)
        # Ranks that began to wait for the key later have not timed out yet, but are stuck too.
        later = [failure.wait for failure in self._history.trace.failures]
        alike = [
            wait
            for wait in (*later, *self._graph.waits.values(), *waits)
            if isinstance(other := wait.subject, KeyWait)
            and (other.store, other.set_by) == (subject.store, None)
            and not set(other.keys).isdisjoint(subject.keys)
        ]
        waits = list({wait.rank: wait for wait in (*waits, *alike)}.values())
        advice = "Check that some rank sets it, in the same store and under the same prefix."
        others = [key for key in subject.present if key not in subject.keys]
        if close := difflib.get_close_matches(subject.keys[0], others, n=1):
            advice = f"The store does hold {close[0]!r}. {advice}"
        what = "which no rank sets"
        if subject.keys[0] in subject.present:
            what = "which never gets the value that is needed"
        if setters := _missing_setters(subject, self._history.trace.world):
            what = f"which {wording.ranks(setters)} did not set, though the others set theirs"
        return self._unanswered_store_wait("key-never-set", waits, what, advice, setters)

    def _stalled(self, *stalls: NoProgress) -> Finding | None:
        for stall in stalls:
            code, what, advice = _STALLS[stall]
            if waits := [wait for wait in self._waits_of(NoProgress) if wait.subject is stall]:
                ranks = [wait.rank for wait in waits]
                if (on := waits[0].on) and on.advice:
                    what, advice = f"wait[s] {on.text}", on.advice
                rows = wording.rows(waits) + self._other_waiters(ranks)
                return self._finding(code, self._held_up_by(ranks, what), rows, advice, ranks)
        return None

    def _locations(self, ranks: Collection[int]) -> tuple[Row, ...]:
        waits = self._graph.waits
        busy = fold((rank, "[is|are] busy", CallSite()) for rank in ranks if rank not in waits)
        return wording.rows(waits[rank] for rank in ranks if rank in waits) + busy

    def _never_arrived(self) -> Finding | None:
        ranks = [rank for rank in self._absent if rank not in self._graph.failed]
        if not ranks:
            return None
        message = self._held_up_by(ranks, "never came")
        rows = self._other_waiters(ranks) + self._locations(ranks)
        advice = "It would not have come later either, so a longer timeout alone would not help."
        return self._finding("never-arrived", message, rows, advice, ranks)

    def _slow_rank(self) -> Finding | None:
        if not self._late:
            return None
        graph = self._graph
        first = min(graph.failed.values(), key=lambda wait: wait.since)
        arrived = max(self._arrivals.get(r) or self._history.trace.ends[r].time for r in self._late)
        at_least = "" if self._arrivals.keys() >= set(self._late) else "more than "
        message = (
            f"{wording.ranks(self._late)} came too late: {self._gave_up(first)}, and would have "
            f"had to wait {at_least}{wording.duration(arrived - first.since)}"
        )
        advice = (
            "Do the slow work before the job or on every rank, or wait for it in a group with a "
            "longer timeout."
        )
        if isinstance(first.subject, GroupJoin) and first.subject.is_in_a_first_call:
            advice += " Use that group once beforehand: connecting has the store's timeout."
        rows = self._locations(self._late) + self._other_waiters(self._late)
        return self._finding("slow-rank", message, rows, advice, self._late)

    def _gave_up(self, wait: RankWait) -> str:
        ranks, waited = self._graph.failed, wording.duration(self._graph.time - wait.since)
        return f"{wording.ranks(ranks)} gave up after {waited} {wording.awaited(wait)}"

    def _slow_operation(self) -> Finding:
        failed = self._graph.failed
        message = self._gave_up(next(iter(failed.values())))
        advice = "All the ranks that it needs had come. The timeout is shorter than the operation."
        return self._finding("slow-operation", message, wording.rows(failed.values()), advice, ())


def _while_clause(waits: Collection[RankWait], awaited: Collection[int]) -> str:
    """Returns the clause "while ranks ... wait for it", for the ranks that wait like the first."""
    if not waits:
        return ""
    them = "it" if len(awaited) == 1 else "them"
    waiting = f"wait[s] for {them} {wording.awaited(next(iter(waits)))}"
    return f" while {wording.with_subject(wording.first_alike(waits), waiting)}"


def _missing_setters(wait: KeyWait, world: int) -> tuple[int, ...]:
    """If the keys are numbered by rank, returns the ranks whose keys are missing."""
    present = set(wait.present)
    for number in reversed(list(re.finditer(r"\d+", wait.keys[0]))):
        before, after = wait.keys[0][: number.start()], wait.keys[0][number.end() :]
        missing = tuple(rank for rank in range(world) if f"{before}{rank}{after}" not in present)
        if int(number[0]) in missing and len(missing) <= world / 2:
            return missing
    return ()


def _expected_ranks(wait: RankWait) -> int:
    match wait.subject:
        case GroupJoin(group_spec=spec):
            return spec.size
        case StoreConnect(expected=int(expected)):
            return expected
    return 0


def _advice_on_leaving(wait: RankWait, left: tuple[Row, ...], is_misaligned: bool) -> str:
    subject = wait.subject
    if isinstance(subject, GroupJoin) and subject.is_split:
        return SPLIT_RULE
    if isinstance(subject, GroupJoin) and subject.is_in_a_first_call:
        return connections.advice_on_an_absence(subject)
    if isinstance(subject, GroupJoin) and subject.group_spec.declared:
        return NEW_GROUP_RULE
    if not isinstance(subject, Call):
        return "Every rank must take part in the rendezvous."
    if subject.signature.kind in POINT_TO_POINT:
        return "Every send needs one receive, with the same tag and group."
    if is_misaligned:
        return "One call was skipped or repeated, and the backend paired the later ones wrongly."
    if advice := advice_on_ddp(subject):
        return advice
    if any(row.site.lines == subject.site.lines for row in left):
        return "Ranks went round this loop a different number of times. Agree on the count first."
    return "Every member must make this call. Look for a branch that only some ranks take."
