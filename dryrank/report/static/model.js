// One attempt: its lanes, the bars in each, and which bars belong together.

const MAX_ROWS = 5; // of calls that overlap in a lane
const MAX_STREAM_ROWS = 4; // further streams share the last
const UNFOLDED_AT_ONCE = 16;
const MAX_UNFOLDED = 192; // a canvas can only be so high

class Model {
  constructor(data) {
    this.data = data;
    this.folds = data.folds.map((fold) => ({ ...fold, size: sizeOf(fold.ranks), opened: new Set() }));
    this.arrange();
  }

  // A lane for each fold, and under it one for each rank that has been taken out of it.
  arrange() {
    this.lanes = this.folds.flatMap((fold) => [
      this.lane(fold, fold.shown, false),
      ...[...fold.opened].sort((a, b) => a - b).map((rank) => this.lane(fold, rank, true)),
    ]);
    this.links = new Map();
    for (const bar of this.lanes.flatMap((lane) => lane.bars)) {
      if (!bar.link) continue;
      if (!this.links.has(bar.link)) this.links.set(bar.link, []);
      this.links.get(bar.link).push(bar);
    }
    for (const bars of this.links.values()) {
      const last = Math.max(...bars.map((bar) => bar.start));
      for (const bar of bars) bar.lastArrival = bar.isUntimed && !bar.isMessage ? last : clamp(last, bar.start, bar.end);
    }
    this.lanes.forEach(Model.stack);
  }

  // Dumps often say only when a call was made. It is then drawn up to its last member's arrival.
  static stack(lane) {
    let previous = -Infinity;
    for (const bar of lane.bars.filter((it) => it.isUntimed)) {
      bar.end = bar.lastArrival ?? bar.start;
      bar.start = clamp(previous, bar.start, bar.end);
      previous = bar.end;
    }
    for (const wait of lane.bars.filter((it) => it.node)) wait.start = clamp(previous, wait.start, wait.end);
    const busyUntil = [];
    for (const bar of lane.bars.sort((a, b) => a.start - b.start).filter((it) => !it.work)) {
      const free = busyUntil.findIndex((until) => until <= bar.start);
      bar.row = Math.min(free < 0 ? busyUntil.length : free, MAX_ROWS - 1);
      busyUntil[bar.row] = Math.max(busyUntil[bar.row] ?? -Infinity, bar.end);
    }
    // Below the calls, each stream has a row, the busiest first.
    const [callRows, compute] = [Math.max(busyUntil.length, 1), lane.bars.filter((it) => it.work)];
    const busy = new Map();
    for (const { work, start, end } of compute) busy.set(work.stream, (busy.get(work.stream) ?? 0) + end - start);
    const rows = new Map([...busy].sort((a, b) => b[1] - a[1]).map(([stream], row) => [stream, row]));
    for (const bar of compute) bar.row = callRows + Math.min(rows.get(bar.work.stream), MAX_STREAM_ROWS - 1);
    lane.rows = callRows + Math.min(rows.size, MAX_STREAM_ROWS);
  }

  lane(fold, rank, isInner) {
    const { data } = this;
    const recorded = rank in data.ranks ? rank : fold.shown;
    const { calls, compute, end, fate } = data.ranks[recorded];
    const lane = { fold, rank, recorded, isInner, end, ...data.table[fate] };
    lane.isCulprit = holds(data.culprits, rank);
    lane.isOwn = isInner ? recorded === rank : fold.size === 1; // its peers and groups are those of its label
    const isHit = (fault) => holds(fault.ranks, rank);
    const isCause = (lane.isCulprit && data.outcome === "crash") || data.faults.some((it) => isHit(it) && it.time === end);
    lane.hasCrashed = isCause && end !== null;
    // A fault that hits no rank, such as the loss of a store, is marked on all lanes.
    const faults = data.faults.filter((fault) => isHit(fault) || !fault.ranks.length);
    lane.marks = [...faults.map((fault) => ({ lane, fault })), ...(end === null ? [] : [{ lane }])];
    lane.bars = [...this.callBars(lane, calls), ...this.waitBars(lane, calls), ...this.computeBars(lane, compute)];
    return lane;
  }

  // Calls that never got their turn on a stream become one bar, behind the last that did.
  callBars(lane, calls) {
    const { table, groups, ended: endOfRun } = this.data;
    const bars = calls.map(([what, group, seq, posted, started, ended, error, peer, partner]) => {
      const call = { ...table[what], group, seq, posted, started, ended, peer, error: table[error] };
      const isMessage = call.kind === "send" || call.kind === "recv";
      const sender = call.kind === "send" ? [lane.recorded, seq] : [peer, partner];
      const start = started ?? posted;
      const isLinked = isMessage ? partner !== null && lane.recorded === lane.rank : holds(groups[group].ranks, lane.rank);
      const whom = lane.isOwn ? ` ${call.kind === "send" ? "to" : "from"} ${peer ?? "any"}` : "";
      return {
        lane, call, start, isMessage,
        end: Math.max(start, ended ?? lane.end ?? endOfRun),
        isQueued: started === null,
        isOpen: ended === null,
        isUntimed: ended === started && ended !== null,
        isBad: ended === null || error !== null,
        link: isLinked && (isMessage ? `${group}:${sender}` : `${group}#${seq}`),
        label: isMessage ? `${call.kind}${whom}` : `${call.kind} #${seq}`,
      };
    });
    const running = bars.filter((bar) => !bar.isQueued);
    const [first, ...behind] = bars.filter((bar) => bar.isQueued);
    if (!first) return running;
    const start = running.reduce((latest, bar) => Math.max(latest, bar.start), first.start);
    const label = `${first.label}${behind.length ? ` and ${behind.length} more` : ""}, still queued`;
    return [...running, { ...first, start, end: Math.max(start, first.end), label, link: false }];
  }

  computeBars(lane, compute) {
    return compute.map(([stream, start, end, operators, site]) => ({
      lane, start, end: Math.max(start, end), label: count(operators, "operator"),
      work: { stream: this.data.table[stream], site },
    }));
  }

  waitBars(lane, calls) {
    const node = this.data.nodes.find((it) => it.since !== null && !it.in_call && holds(it.ranks, lane.rank));
    if (!node) return [];
    const label = node.text.replace(/^(is|are) /, "").replace(/^waits? /, "waiting ");
    const wentOn = lane.status !== "stuck" || calls.some(([, , , posted]) => posted > node.since);
    const end = wentOn ? this.data.waitedUntil : lane.end;
    return [{ lane, node, label, isOpen: true, start: node.since, end: Math.max(node.since, end) }];
  }

  // The calls at which the ranks diverged, and the members' lanes that have none.
  atDivergence() {
    const { divergence, groups } = this.data;
    const bars = this.links.get(`${divergence?.group}#${divergence?.seq}`) ?? [];
    const lacks = (lane) => !this.data.ranks[lane.recorded].calls.some(([, group, seq]) => group === divergence.group && seq >= divergence.seq);
    const absent = bars.length ? this.lanes.filter((lane) => [lane.rank, lane.recorded].every((rank) => holds(groups[divergence.group].ranks, rank)) && lacks(lane)) : [];
    return { bars, absent };
  }

  toggle(fold) {
    if (fold.opened.size) fold.opened.clear();
    else for (const rank of ranksIn(fold.ranks)) {
      if (fold.opened.size === UNFOLDED_AT_ONCE) break;
      this.open(fold, rank);
    }
    this.arrange();
  }

  open(fold, rank) {
    const opened = this.folds.reduce((sum, it) => sum + it.opened.size, 0);
    if (opened >= MAX_UNFOLDED) this.folds.find((it) => it !== fold && it.opened.size)?.opened.clear();
    fold.opened.add(rank);
  }

  // Gives this rank a lane of its own.
  find(rank) {
    const fold = this.folds.find((it) => holds(it.ranks, rank));
    if (fold?.size > 1) {
      this.open(fold, rank);
      this.arrange();
    }
    return this.lanes.findLast((lane) => lane.rank === rank);
  }
}
