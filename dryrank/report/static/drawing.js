// Paints the lanes and the axis above them.

const ROW = 24;
const BAR = 20;
const LANE_MARGIN = 9;
const AXIS_HEIGHT = 46;
const MAX_LINKS = 150; // more than these in view would hide the bars
const END_COLOURS = new Map([["finished", "good"], ["failed", "bad"], ["killed", "bad"], ["no dump", "bad"]]);
const COLOURS = ["paper", "card", "line", "ink", "muted", "bad", "good", "fault", "collective", "message", "compute", "on-bar"];

const heightOf = (lane) => lane.rows * ROW + 2 * LANE_MARGIN - (ROW - BAR);
const topOf = (bar) => bar.lane.top + LANE_MARGIN + bar.row * ROW;
const colourOf = (bar) => (bar.isBad ? "bad" : bar.work ? "compute" : bar.isMessage ? "message" : "collective");
const middleOf = (bar) => topOf(bar) + BAR / 2;

class Painter {
  constructor(canvas, height, { model, axis, from, to, selected }) {
    Object.assign(this, { model, axis, from, to, selected, height, width: canvas.clientWidth });
    const style = getComputedStyle(canvas);
    this.colour = Object.fromEntries(COLOURS.map((name) => [name, style.getPropertyValue(`--${name}`)]));
    const scale = Math.min(devicePixelRatio, 16000 / height);
    canvas.style.height = `${height}px`;
    [canvas.width, canvas.height] = [this.width * scale, height * scale];
    this.context = canvas.getContext("2d");
    this.context.scale(scale, scale);
    this.context.textBaseline = "middle";
    this.font = style.fontFamily;
  }

  x(place) { return ((place - this.from) / (this.to - this.from)) * this.width; }

  inView(x) { return clamp(x, -8, this.width + 8); }

  box(left, top, right, height, colour, alpha = 1, radius = 0) {
    Object.assign(this.context, { fillStyle: this.colour[colour], globalAlpha: alpha });
    this.context.beginPath();
    this.context.roundRect(left, top, Math.max(right - left, 1), height, radius);
    this.context.fill();
  }

  outline(left, top, right, colour, lineWidth, dashes = []) {
    Object.assign(this.context, { strokeStyle: this.colour[colour], globalAlpha: 1, lineWidth });
    this.context.setLineDash(dashes);
    this.context.beginPath();
    this.context.roundRect(left, top, Math.max(right - left, 1), BAR, 3);
    this.context.stroke();
  }

  line(points, colour, alpha = 1, lineWidth = 1, dashes = []) {
    Object.assign(this.context, { strokeStyle: this.colour[colour], globalAlpha: alpha, lineWidth });
    this.context.setLineDash(dashes);
    this.context.beginPath();
    points.forEach(([x, y]) => this.context.lineTo(x, y));
    this.context.stroke();
  }

  measure(text, weight = 500) {
    this.context.font = `${weight} 11.5px ${this.font}`;
    return this.context.measureText(text).width;
  }

  // Writes the first of the texts that fits.
  write(texts, x, y, room, colour, weight = 500) {
    const text = room > 12 && texts.find((it) => this.measure(it, weight) <= room);
    Object.assign(this.context, { fillStyle: this.colour[colour], globalAlpha: 1 });
    if (text) this.context.fillText(text, x, y + 0.5);
  }

  paintLanes() {
    const { lanes, data } = this.model;
    for (const lane of lanes) {
      if (lane.isCulprit) this.box(0, lane.top, this.width, heightOf(lane), "bad", 0.05);
      this.box(0, lane.top + heightOf(lane) - 1, this.width, 1, "line");
    }
    this.paintLinks(false);
    for (const lane of lanes) this.paintBars(lane);
    this.paintLinks(true);
    if (data.divergence) this.paintDivergence(this.x(this.axis.leave(data.divergence.time)));
    for (const lane of lanes) this.paintMarks(lane);
    for (const bar of this.model.links.get(this.selected?.link) ?? (this.selected?.label ? [this.selected] : [])) {
      const [left, right] = this.edges(bar);
      this.outline(left - 1, topOf(bar), right + 1, "ink", bar === this.selected ? 1.75 : 0.75);
    }
  }

  edges(bar) { return [this.inView(this.x(bar.from)) + 1, this.inView(this.x(bar.to)) - 1]; }

  paintBars(lane) {
    const first = lane.bars.find((bar) => bar.call);
    if (first?.call.seq > 1) {
      const right = this.x(first.from) - 8;
      const text = ["earlier calls are not kept …", "…"].find((it) => this.measure(it, 400) < right);
      if (text) this.write([text], right - this.measure(text, 400), lane.top + LANE_MARGIN + BAR / 2, Infinity, "muted", 400);
    }
    const paintedUntil = [];
    for (const bar of lane.bars.filter((it) => it.to >= this.from && it.from <= this.to)) {
      const [left, right] = this.edges(bar);
      if (right - left >= 2 || bar.isBad || bar.node) this.paintBar(bar, left, right, topOf(bar));
      else if (!(left < paintedUntil[bar.row])) { // thousands may share a few pixels
        Object.assign(this.context, { fillStyle: this.colour[colourOf(bar)], globalAlpha: 1 });
        this.context.fillRect(Math.floor(left), topOf(bar), 2, BAR);
        paintedUntil[bar.row] = Math.floor(left) + 2;
      }
    }
  }

  paintBar(bar, left, right, top) {
    const texts = [bar.label, ...(bar.call ? [bar.call.kind, `#${bar.call.seq}`] : [24, 12].map((n) => `${bar.label.slice(0, n)}…`))];
    const label = (x, colour) => this.write(texts, Math.max(x, 0) + 6, top + BAR / 2, right - Math.max(x, 0) - 9, colour);
    if (bar.node || bar.isQueued) {
      this.box(left, top, right, BAR, bar.node ? "muted" : "paper", 0.18, 3);
      if (bar.isQueued) this.outline(left, top, right, "muted", 1, [2, 3]);
      return label(left, bar.node ? "ink" : "muted");
    }
    const colour = colourOf(bar);
    const met = bar.isBad || !(bar.lastArrival > bar.start) ? left : clamp(this.x(this.axis.enter(bar.lastArrival)), left, right - 2);
    if (met > left) this.box(left, top, right, BAR, colour, 0.25, 3);
    this.box(Math.max(met, left), top, right, BAR, colour, 1, 3);
    if (met - left <= right - met || this.measure(bar.label) + 9 < right - met) return label(met, "on-bar");
    return this.write(texts, Math.max(left, 0) + 6, top + BAR / 2, met - Math.max(left, 0) - 9, "ink");
  }

  // A collective's line runs behind its bars, and a message's arrow in front.
  paintLinks(ofMessages) {
    const isShown = (bar) => bar.to >= this.from && bar.from <= this.to && bar.isMessage === ofMessages;
    const links = [...this.model.links.values()].filter((bars) => bars.length > 1 && bars.some(isShown));
    const isWanted = (bars) => links.length <= MAX_LINKS || bars[0].link === this.selected?.link;
    for (const bars of links.filter(isWanted)) {
      if (ofMessages) {
        const send = bars.find((bar) => bar.call.kind === "send");
        const receive = bars.find((bar) => bar.call.kind === "recv");
        if (send && receive) this.paintArrow(send, receive);
        continue;
      }
      const shared = Math.max(...bars.map((bar) => bar.from)) + Math.min(...bars.map((bar) => bar.to));
      const points = bars.map((bar) => [this.x(clamp(shared / 2, bar.from, bar.to)), middleOf(bar)]);
      this.line(points, bars.some((bar) => bar.isBad) ? "bad" : "collective", 0.7, 1.5);
    }
  }

  paintArrow(send, receive) {
    const side = (Math.sign(topOf(receive) - topOf(send)) * BAR) / 2;
    const [x, y] = [Math.max(this.x(receive.to) - 5, this.x(receive.from)), middleOf(receive) - side];
    const start = [clamp(x - 28, this.x(send.from), this.x(send.to)), middleOf(send) + side];
    const angle = Math.atan2(y - start[1], x - start[0]);
    const barb = (turn) => [x - 6 * Math.cos(angle + turn), y - 6 * Math.sin(angle + turn)];
    this.line([start, [x, y]], "ink", 0.55);
    this.line([barb(0.45), [x, y], barb(-0.45)], "ink", 0.55);
  }

  paintDivergence(x) {
    this.line([[x, 0], [x, this.height]], "bad", 1, 1.5, [5, 3]);
    const { bars, absent } = this.model.atDivergence();
    for (const lane of absent) {
      const [left, right] = this.edges(bars[0]);
      const isInTheWay = (bar) => !bar.work && bar.to > bars[0].from && bar.from < bars[0].to;
      if (lane.bars.some(isInTheWay)) continue;
      const text = `not in ${bars[0].label}`;
      this.outline(left, lane.top + LANE_MARGIN, right, "bad", 1, [3, 3]);
      const start = right - this.measure(text) - 8;
      if (start > Math.max(left, 0) + 80) this.write([text], start, lane.top + LANE_MARGIN + BAR / 2, Infinity, "bad");
    }
  }

  paintMarks(lane) {
    if (lane.end !== null) {
      const [x, top] = [this.x(this.axis.leave(lane.end)), lane.top + LANE_MARGIN];
      const colour = END_COLOURS.get(lane.status) ?? "muted";
      this.box(x + 1, top, x + 3.5, BAR, colour, 1, 1);
      this.write([lane.status], x + 8, top + BAR / 2, Infinity, colour, 600);
    }
    for (const fault of lane.faults) {
      const x = this.x(this.axis.leave(fault.time));
      this.line([[x, lane.top], [x, lane.top + heightOf(lane)]], "fault", 1, 2);
      this.context.fillStyle = this.colour.fault;
      this.context.fill(new Path2D(`M${x - 6} ${lane.top}h12l-6 8z`));
    }
  }

  paintAxis() {
    this.paintFlags();
    const ticks = [...this.axis.ticks(this.from, this.to, ((this.to - this.from) * 104) / this.width)];
    const taken = ticks.map(([place, time], index) => {
      const neighbours = [ticks[index - 1], ticks[index + 1]].filter(Boolean);
      const text = nameTime(time, Math.min(time, ...neighbours.map(([, other]) => Math.abs(other - time))));
      const x = this.x(place);
      this.line([[x, 28], [x, AXIS_HEIGHT]], "muted", 0.5);
      this.box(x + 3, 29, x + 5 + this.measure(text, 400), 12, "card");
      this.write([text], x + 4, 35, this.width - x - 4, "muted", 400);
      return [x, x + 8 + this.measure(text, 400)];
    });
    for (const [from, to, length] of this.axis.shortened(this.from, this.to)) {
      const [left, right, text] = [this.inView(this.x(from)), this.inView(this.x(to)), `← ${nameDuration(length)} →`];
      if (right - left < 8) continue;
      this.line([[left, AXIS_HEIGHT - 1.5], [right, AXIS_HEIGHT - 1.5]], "muted", 0.8, 2, [2, 2]);
      const x = (left + right - this.measure(text)) / 2;
      if (taken.every(([a, b]) => b < x || a > x + this.measure(text))) this.write([text], x, 35, right - left, "ink");
    }
  }

  // A flag is drawn to the right of its time, or to the left where that place is taken.
  paintFlags() {
    const { divergence, faults } = this.model.data;
    const flags = faults.map((fault) => [fault.time, `fault: ${fault.kind}`, "fault"]);
    if (divergence) flags.unshift([divergence.time, divergence.is_a_guess ? "first failed call" : "point of divergence", "bad"]);
    const taken = [];
    for (const [time, text, colour] of flags) {
      const [x, width] = [this.x(this.axis.leave(time)), this.measure(text, 700) + 14];
      if (x < 0 || x > this.width) continue;
      this.line([[x, 6], [x, AXIS_HEIGHT]], colour, 1, 1.5);
      const isFree = (left) => left >= -1 && left + width <= this.width && taken.every(([a, b]) => left + width <= a + 1 || left >= b);
      const left = [x - 0.75, x - width].find(isFree);
      if (left === undefined) continue;
      taken.push([left, left + width]);
      this.box(left, 5, left + width, 18, colour, 1, 3);
      this.write([text], left + 7, 14, Infinity, "on-bar", 700);
    }
  }
}
