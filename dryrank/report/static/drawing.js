// Paints the lanes.

const ROW = 24;
const BAR = 20;
const LANE_MARGIN = 9;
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
    if (data.divergence) this.paintDivergence(this.x(this.axis.mark(data.divergence.time)));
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
    for (const mark of lane.marks) {
      const [x, top] = [this.x(mark.from), lane.top + LANE_MARGIN];
      if (mark.fault) {
        this.line([[x, lane.top], [x, lane.top + heightOf(lane)]], "fault", 1, 2);
        this.context.fillStyle = this.colour.fault;
        this.context.fill(new Path2D(`M${x - 6} ${lane.top}h12l-6 8z`));
      } else {
        const colour = END_COLOURS.get(lane.status) ?? "muted";
        this.box(x + 1, top, x + 3.5, BAR, colour, 1, 1);
        this.write([lane.status], x + 8, top + BAR / 2, Infinity, colour, 600);
      }
      if (mark === this.selected) this.outline(x - 4, top, x + (mark.fault ? 4 : this.measure(lane.status, 600) + 13), "ink", 1.75);
    }
  }
}
