// The timeline of one run: what is in view, what is selected, and how the user changes both.

const USUAL_BAR = 112; // pixels in the first view, which is room for a call's name
const KEYS = {
  "+": "zoomIn", "=": "zoomIn", w: "zoomIn", "-": "zoomOut", s: "zoomOut",
  ArrowLeft: "left", a: "left", ArrowRight: "right", d: "right",
  ",": "earlier", ".": "later", ArrowUp: "above", ArrowDown: "below",
  0: "showAll", f: "showCause", t: "otherScale", Escape: "deselect",
};
const FOLD_CAVEATS = { times: "", calls: "times differ", fate: "calls differ" };

class Timeline {
  constructor(section) {
    section.append(document.getElementById("timeline").content.cloneNode(true));
    this.part = (name) => section.querySelector(`.${name}`);
    const { opensAt, attempts } = JSON.parse(section.querySelector("script").textContent);
    this.attempts = attempts;
    this.listen(section);
    if (attempts.length > 1) this.part("attempts").append(...attempts.map((_, n) => this.attemptButton(n)));
    this.showAttempt(opensAt);
    new ResizeObserver(() => { this.paint(); this.graph.draw(); }).observe(section);
    matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => this.paint());
  }

  attemptButton(number) {
    const { world, outcome } = this.attempts[number];
    const size = this.attempts.some((it) => it.world !== world) ? `, ${count(world, "rank")}` : "";
    const button = element("button", "", `attempt ${number}${size}: ${outcome}`);
    button.addEventListener("click", () => this.showAttempt(number));
    return button;
  }

  showAttempt(number) {
    const data = this.attempts[number];
    [...this.part("attempts").children].forEach((button, n) => button.setAttribute("aria-pressed", n === number));
    this.model = new Model(data);
    this.part("waits").hidden = !data.nodes.length;
    const hasEdges = data.nodes.some((node) => node.waits_for.length);
    this.part("when").textContent = `at ${nameTime(data.waitedUntil ?? 0)}${hasEdges ? "" : "; no one rank is awaited"}`;
    this.part("cut-off").hidden = !data.nodes.some((node) => node.cut_off_from.length);
    this.graph = new Graph(this.part("graph"), data, (rank) => this.find(rank));
    this.graph.draw();
    const leftOut = [[data.leftOut, "call"], [data.computeLeftOut, "compute bar"]].filter(([n]) => n).map((it) => count(...it));
    this.part("caveat").textContent = leftOut.length ? `Not shown: ${leftOut.join(" and ")} from earlier on, or of folded ranks.` : "";
    this.part("legend .compute").parentElement.hidden = !Object.values(data.ranks).some((it) => it.compute.length);
    this.axis = null;
    this.layOut(true);
    this.showCause();
    const bars = this.model.lanes.flatMap((lane) => lane.bars);
    const suspects = [...this.model.atDivergence().bars, ...bars.filter((bar) => bar.isBad).sort((a, b) => a.start - b.start)];
    this.select(suspects.find((bar) => bar.lane.isCulprit && bar.link === suspects[0].link) ?? suspects[0], false);
  }

  // Call this after the lanes or the scale have changed. The same stretch of time stays in view.
  layOut(isByEvents = this.axis.isByEvents) {
    const old = this.axis;
    this.axis = new Axis(this.model, isByEvents);
    this.height = this.model.lanes.reduce((top, lane) => (lane.top = top) + heightOf(lane), 0);
    const focused = this.model.folds.find((fold) => fold.button === document.activeElement);
    this.part("labels").replaceChildren(...this.model.lanes.map((lane) => this.label(lane)));
    focused?.button.focus({ preventScroll: true });
    this.part("controls [data-do=byEvents]").setAttribute("aria-pressed", isByEvents);
    this.part("controls [data-do=byTime]").setAttribute("aria-pressed", !isByEvents);
    if (old) this.frame(this.axis.placeOf(old.timeAt(this.from)), this.axis.placeOf(old.timeAt(this.to)));
  }

  label(lane) {
    const { fold } = lane;
    const isFolded = fold.size > 1 && !lane.isInner;
    const title = isFolded ? `${fold.opened.size ? "▾" : "▸"} ${count(fold.size, "rank")}` : `rank ${lane.rank}`;
    const isBorrowed = lane.recorded !== lane.rank;
    const remarks = [lane.isCulprit && "culprit", isFolded && nameRanks(fold.ranks, 3).replace("ranks ", ""), isBorrowed && `as rank ${lane.recorded}`];
    const caveat = (isFolded || isBorrowed) && FOLD_CAVEATS[fold.same];
    const classes = ["label", lane.isInner && "inner", lane.isCulprit && "culprit"].filter(Boolean).join(" ");
    const heading = element("span", "", element("b", "", title), caveat && element("small", "", ` ${caveat}`));
    const label = element(isFolded ? "button" : "div", classes, heading, element("small", "", joined(...remarks)));
    label.style.height = `${heightOf(lane)}px`;
    if (isFolded) {
      label.title = `${nameRanks(fold.ranks, 12)}, shown as rank ${fold.shown}`;
      label.setAttribute("aria-expanded", fold.opened.size > 0);
      label.addEventListener("click", () => this.unfold(fold));
      fold.button = label;
    }
    return (lane.label = label);
  }

  unfold(fold) {
    this.model.toggle(fold);
    this.layOut();
    this.select(null);
  }

  find(rank) {
    const lane = this.model.find(rank);
    if (!lane) return false;
    this.layOut();
    this.reveal(lane.bars.find((bar) => bar.isBad || bar.node) ?? lane.bars.at(-1) ?? lane.marks.at(-1) ?? { lane });
    return true;
  }

  paint() {
    if (!this.part("plot").clientWidth) return;
    new Painter(this.part("plot"), this.height, this).paintLanes();
    new Ruler(this.part("axis"), this).paint();
  }

  show(from, to) {
    const whole = this.axis.length;
    const width = clamp(to - from, this.axis.isByEvents ? 0.02 : Math.max(whole * 1e-13, 1e-9), 2 * whole);
    const middle = clamp((from + to) / 2, 0, whole);
    [this.from, this.to] = [middle - width / 2, middle + width / 2];
    this.paint();
  }

  // Shows a range with room at its sides, and for the status after a rank's end.
  frame(from, to) {
    const [width, pixels] = [to - from || this.axis.length, this.part("plot").clientWidth || 1000];
    const perPixel = width / Math.max(pixels - 98, 1);
    this.show(from - 14 * perPixel, from + width + 84 * perPixel);
  }

  showAll() { this.frame(0, this.axis.length); }

  showCause() {
    if (!this.axis.isByEvents) this.layOut(true);
    const { axis, model: { data, lanes } } = this;
    const time = data.divergence?.time ?? data.faults[0]?.time;
    const widths = lanes.flatMap((lane) => lane.bars.map((bar) => bar.to - bar.from));
    const width = Math.max(median(widths) ?? 1, INSTANT) * Math.max(this.part("plot").clientWidth / USUAL_BAR, 6);
    if (axis.length < 1.3 * width) return this.showAll();
    const cause = time === undefined ? axis.length : axis.mark(time);
    const from = clamp(cause - 0.45 * width, 0, axis.length - width);
    return this.frame(from, from + width);
  }

  zoom(factor, around = this.selected?.from >= this.from && this.selected.from <= this.to ? this.selected.from : (this.from + this.to) / 2) {
    this.show(around + (this.from - around) * factor, around + (this.to - around) * factor);
  }

  pan(share) {
    const by = (this.to - this.from) * share;
    this.show(this.from + by, this.to + by);
  }

  // The details stay in the window once the user has chosen something.
  select(selected, isChosen = true) {
    this.selected = selected;
    this.part("details").classList.toggle("pinned", Boolean(selected && isChosen));
    this.part("details").replaceChildren(...describe(this.model, selected));
    this.paint();
  }

  // Selects an item, and scrolls it out from under the axis or the details.
  choose(item) {
    this.select(item);
    if (!item) return;
    const boxOf = (name) => this.part(name).getBoundingClientRect();
    const top = () => boxOf("plot").top + topOf({ row: 0, ...item }) - LANE_MARGIN;
    scrollBy(0, Math.max(top() + BAR + 2 * LANE_MARGIN - boxOf("details").top, 0));
    scrollBy(0, Math.min(top() - boxOf("top").bottom, 0));
  }

  reveal(item) {
    if (!item) return;
    if (item.to < this.from || item.from > this.to) this.pan((item.from - this.from) / (this.to - this.from) - 0.4);
    item.lane.label.scrollIntoView({ block: this.height > innerHeight / 2 ? "center" : "nearest" });
    this.choose(item);
  }

  // Moves the selection along its lane, or to the nearest bar, fault or end of another lane.
  step(along, across) {
    const itemsOf = ({ bars, marks }) => [...marks.filter((it) => it.fault), ...bars, ...marks.filter((it) => !it.fault)].sort((a, b) => a.from - b.from);
    const lanes = this.model.lanes.filter((lane) => lane.bars.length || lane.marks.length);
    const now = lanes.includes(this.selected?.lane) ? this.selected : null;
    const lane = now ? lanes[lanes.indexOf(now.lane) + across] : lanes[0];
    if (!lane) return;
    const [items, place] = [itemsOf(lane), now ? now.from : (this.from + this.to) / 2];
    const distance = (item) => (now?.link && item.link === now.link ? -1 : Math.abs(item.from - place));
    this.reveal(now && along ? items[items.indexOf(now) + along] : items.reduce((best, it) => (distance(it) < distance(best) ? it : best)));
  }

  placeAt(event) {
    const box = this.part("plot").getBoundingClientRect();
    return this.from + ((event.clientX - box.left) / box.width) * (this.to - this.from);
  }

  itemAt(event) {
    const box = this.part("plot").getBoundingClientRect();
    const [place, y, pixel] = [this.placeAt(event), event.clientY - box.top, (this.to - this.from) / box.width];
    const lane = this.model.lanes.findLast((it) => it.top <= y);
    if (!lane || y > this.height) return null;
    const offset = (mark) => (place - mark.from) / pixel;
    const fault = lane.marks.find((it) => it.fault && Math.abs(offset(it)) < 5);
    const end = lane.marks.find((it) => !it.fault && offset(it) > 0 && offset(it) < 64);
    const isHit = (slack) => (bar) => Math.abs(y - middleOf(bar)) <= ROW / 2 && bar.from - slack <= place && place <= bar.to + slack;
    return fault ?? lane.bars.findLast(isHit(0)) ?? end ?? lane.bars.findLast(isHit(3 * pixel));
  }

  listen(section) {
    const actions = {
      zoomIn: () => this.zoom(0.6), zoomOut: () => this.zoom(1 / 0.6),
      left: () => this.pan(-0.15), right: () => this.pan(0.15),
      earlier: () => this.step(-1, 0), later: () => this.step(1, 0),
      above: () => this.step(0, -1), below: () => this.step(0, 1),
      showAll: () => this.showAll(), showCause: () => this.showCause(),
      byEvents: () => this.layOut(true), byTime: () => this.layOut(false),
      otherScale: () => this.layOut(!this.axis.isByEvents), deselect: () => this.select(null),
    };
    for (const button of section.querySelectorAll("[data-do]")) button.addEventListener("click", actions[button.dataset.do]);
    this.part("chart").addEventListener("keydown", (event) => {
      const action = actions[KEYS[event.key] ?? KEYS[event.key.toLowerCase()]];
      if (!action || event.ctrlKey || event.metaKey || event.altKey) return;
      event.preventDefault();
      action();
    });
    const field = this.part("find");
    field.addEventListener("input", () => field.setCustomValidity(""));
    field.addEventListener("keydown", (event) => {
      if (event.key !== "Enter" || this.find(parseRank(field.value))) return;
      field.setCustomValidity(`The ranks are 0 to ${this.model.data.world - 1}.`);
      field.reportValidity();
    });
    section.querySelectorAll("canvas").forEach((canvas) => followPointers(canvas, this));
  }
}
