// Paints what is above the lanes: a row of flags for faults, one for the divergence, and the times.

const FLAG_ROW = 20;
const TICKS_HEIGHT = 22;

class Ruler extends Painter {
  constructor(canvas, view) {
    const { faults, divergence } = view.model.data;
    super(canvas, 4 + FLAG_ROW * ((faults.length > 0) + Boolean(divergence)) + TICKS_HEIGHT, view);
  }

  paint() {
    this.paintFlags();
    const [top, middle] = [this.height - 18, this.height - 11];
    const ticks = [...this.axis.ticks(this.from, this.to, ((this.to - this.from) * 104) / this.width)];
    const taken = ticks.map(([place, time], index) => {
      const neighbours = [ticks[index - 1], ticks[index + 1]].filter(Boolean);
      const text = nameTime(time, Math.min(time, ...neighbours.map(([, other]) => Math.abs(other - time))));
      const x = this.x(place);
      this.line([[x, top], [x, this.height]], "muted", 0.5);
      this.box(x + 3, top + 1, x + 5 + this.measure(text, 400), 12, "card");
      this.write([text], x + 4, middle, this.width - x - 4, "muted", 400);
      return [x, x + 8 + this.measure(text, 400)];
    });
    for (const [from, to, length] of this.axis.shortened(this.from, this.to)) {
      const [left, right, text] = [this.inView(this.x(from)), this.inView(this.x(to)), `← ${nameDuration(length)} →`];
      if (right - left < 8) continue;
      this.line([[left, this.height - 1.5], [right, this.height - 1.5]], "muted", 0.8, 2, [2, 2]);
      const x = (left + right - this.measure(text)) / 2;
      if (taken.every(([a, b]) => b < x || a > x + this.measure(text))) this.write([text], x, middle, right - left, "ink");
    }
  }

  paintFlags() {
    const { divergence, faults } = this.model.data;
    this.paintRow(faults, 5, "fault", (shared) => {
      const [many, kinds] = [count(shared.length, "fault"), [...new Set(shared.map((it) => it.kind))]];
      return [`${shared.length > 1 ? many : "fault"}: ${kinds.join(", ")}`, many];
    });
    const name = divergence?.is_a_guess ? "first failed call" : "point of divergence";
    if (divergence) this.paintRow([divergence], faults.length ? 5 + FLAG_ROW : 5, "bad", () => [name]);
  }

  // Each event in view has a pole. Events whose flags would overlap share one.
  paintRow(events, top, colour, textsOf) {
    const xOf = (event) => this.x(this.axis.mark(event.time));
    const flagOf = (shared) => {
      const texts = textsOf(shared);
      const text = texts.find((it) => this.measure(it, 700) + 14 <= this.width) ?? texts.at(-1);
      const width = this.measure(text, 700) + 14;
      const left = Math.max(Math.min(xOf(shared[0]) - 0.75, this.width - width), 0);
      return { shared, text, left, right: Math.max(left + width, xOf(shared.at(-1)) + 0.75) };
    };
    const flags = [];
    for (const event of events.filter((it) => xOf(it) >= 0 && xOf(it) <= this.width).sort((a, b) => a.time - b.time)) {
      this.line([[xOf(event), top + 1], [xOf(event), this.height]], colour, 1, 1.5);
      let flag = flagOf([event]);
      while (flags.at(-1)?.right + 2 > flag.left) flag = flagOf(flags.pop().shared.concat(flag.shared));
      flags.push(flag);
    }
    for (const { text, left, right } of flags) {
      this.box(left, top, right, 18, colour, 1, 3);
      this.write([text], left + 7, top + 9, Infinity, "on-bar", 700);
    }
  }
}
