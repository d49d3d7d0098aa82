// Where a time lies along the timeline. A hang is microseconds of work and then minutes of nothing,
// so by events a gap is as wide as the logarithm of its length.

const NARROWEST = 0.06;
const WIDEST = 2;
const WIDER_BY_DECADE = 0.25; // for a gap that is longer than a usual call
const IDLE_SHARE = 0.2; // of its width, for a gap in which no lane has a bar
const INSTANT = 1; // the width of a bar that has no length

class Axis {
  constructor(model, isByEvents) {
    const { data, lanes } = model;
    const bars = lanes.flatMap((lane) => lane.bars);
    const marks = [data.started, data.ended, data.divergence?.time, ...data.faults.map((it) => it.time)];
    const all = [...marks, ...lanes.map((lane) => lane.end), ...bars.flatMap((bar) => [bar.start, bar.end])];
    this.times = [...new Set(all.filter(Number.isFinite))].sort((a, b) => a - b);
    this.indexes = new Map(this.times.map((time, index) => [time, index]));
    this.isByEvents = isByEvents;
    const lengths = bars.filter((bar) => !bar.node && !bar.isBad && !bar.isUntimed).map((bar) => bar.end - bar.start);
    const pauses = lanes.flatMap((lane) => lane.bars.map((bar, i) => bar.start - lane.bars[i - 1]?.start));
    this.usual = median(lengths) ?? 4 * (median(pauses) ?? this.shortestGap());
    this.causes = new Set([...data.faults.map((it) => it.time), ...lanes.filter((it) => it.hasCrashed).map((it) => it.end)]);
    this.layOut(lanes, bars);
    lanes.forEach((lane) => this.place(lane));
  }

  shortestGap() {
    return this.times.reduce((least, time, i) => (i ? Math.min(least, time - this.times[i - 1]) : least), 1);
  }

  // A time is entered at one place and left at a later one, if bars without a length lie in it or
  // short open ones run up to it. Its faults are marked in between, ahead of the calls that they fail.
  layOut(lanes, bars) {
    const change = this.times.map(() => 0);
    for (const bar of bars) {
      change[this.indexes.get(bar.start)]++;
      change[this.indexes.get(bar.end)]--;
    }
    const [early, late] = [this.times.map(() => 0), this.times.map(() => 0)];
    for (const { bar, isLate, nth } of lanes.flatMap((lane) => [...this.instantsOf(lane)])) {
      const [counts, index] = [isLate ? late : early, this.indexes.get(bar.end)];
      counts[index] = Math.max(counts[index], nth + 1);
    }
    const isShort = (bar) => bar.isOpen && bar.end - bar.start < this.usual && !this.followsACause(bar);
    for (const bar of this.isByEvents ? bars.filter(isShort) : []) early[this.indexes.get(bar.end)] ||= 1;
    let [place, running] = [0, 0];
    [this.enters, this.marks] = [[], []];
    this.leaves = this.times.map((time, index) => {
      if (index) place += this.width(time - this.times[index - 1], running > 0);
      running += change[index];
      this.enters.push(place);
      this.marks.push((place += early[index] * INSTANT));
      return (place += late[index] * INSTANT);
    });
    this.length = place || 1;
  }

  width(gap, isBusy) {
    if (!this.isByEvents) return gap;
    const decades = Math.log10(1 + (9 * gap) / this.usual); // 1 for a usual call
    const width = Math.min(decades, 1 + (decades - 1) * WIDER_BY_DECADE);
    return clamp(width * (isBusy ? 1 : IDLE_SHARE), NARROWEST, WIDEST);
  }

  followsACause({ isBad, end, lane }) { return isBad && this.causes.has(end) && !(lane.hasCrashed && lane.end === end); }

  // Bars that need room within the moment of their end, each with its number on its side of the mark.
  *instantsOf(lane) {
    const moments = new Map();
    for (const bar of this.isByEvents ? lane.bars : []) {
      const [isInstant, follows] = [!bar.isOpen && (bar.isUntimed || bar.start === bar.end), this.followsACause(bar)];
      if (!isInstant && !follows) continue;
      const before = moments.get(bar.end) ?? { isLate: false, nth: -1 };
      const isLate = follows || before.isLate;
      const nth = isLate === before.isLate ? Math.max(before.nth + isInstant, 0) : 0;
      moments.set(bar.end, { isLate, nth });
      yield { bar, isLate, nth };
    }
  }

  place(lane) {
    const endOf = (time) => (lane.hasCrashed && time === lane.end ? this.mark(time) : this.leave(time));
    for (const bar of lane.bars) {
      bar.from = Math.min(this.leave(bar.start), this.enter(bar.end));
      bar.to = bar.isOpen ? endOf(bar.end) : this.enter(bar.end);
    }
    for (const { bar, isLate, nth } of this.instantsOf(lane)) {
      bar.to = (isLate ? this.mark(bar.end) : this.enter(bar.end)) + (nth + 1) * INSTANT;
      if (bar.start === bar.end) bar.from = bar.to - INSTANT;
    }
    for (const mark of lane.marks) mark.from = mark.to = mark.fault ? this.mark(mark.fault.time) : endOf(lane.end);
  }

  enter(time) { return this.enters[this.indexes.get(time)]; }

  mark(time) { return this.marks[this.indexes.get(time)]; }

  leave(time) { return this.leaves[this.indexes.get(time)]; }

  // The index of the last value that is not above this one.
  static before(values, value) {
    let [low, high] = [0, values.length - 1];
    while (low < high) {
      const middle = (low + high + 1) >> 1;
      if (values[middle] <= value) low = middle;
      else high = middle - 1;
    }
    return low;
  }

  timeAt(place) {
    const i = Axis.before(this.enters, place);
    const share = clamp((place - this.leaves[i]) / (this.enters[i + 1] - this.leaves[i]), 0, 1);
    return share ? this.times[i] + share * (this.times[i + 1] - this.times[i]) : this.times[i];
  }

  placeOf(time) {
    const i = Axis.before(this.times, time);
    const share = clamp((time - this.times[i]) / (this.times[i + 1] - this.times[i]), 0, 1);
    return share ? this.leaves[i] + share * (this.enters[i + 1] - this.leaves[i]) : this.enters[i];
  }

  // Pairs of place and time between two places, at least `room` apart.
  *ticks(from, to, room) {
    if (!this.isByEvents) {
      const power = 10 ** Math.floor(Math.log10(room));
      const step = [1, 2, 5, 10].map((it) => it * power).find((it) => it >= room);
      const first = Math.ceil((Math.max(from, 0) + this.times[0]) / step);
      for (let n = 0; n * step <= to - from; n++) yield [(first + n) * step - this.times[0], (first + n) * step];
      return;
    }
    let next = from;
    for (let i = Axis.before(this.enters, from); this.enters[i] <= to; i++) {
      if (this.enters[i] < next) continue;
      yield [this.enters[i], this.times[i]];
      next = this.enters[i] + room;
    }
  }

  // The gaps between two places that are drawn far shorter than they are.
  *shortened(from, to) {
    if (!this.isByEvents) return;
    for (let i = Axis.before(this.enters, from); this.leaves[i] <= to && i + 1 < this.times.length; i++) {
      const length = this.times[i + 1] - this.times[i];
      if (length > 8 * this.usual) yield [this.leaves[i], this.enters[i + 1], length];
    }
  }
}
