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
    const { outcome, attempts } = JSON.parse(section.querySelector("script").textContent);
    this.attempts = attempts;
    this.listen(section);
    const failed = attempts.findIndex((it) => (outcome === "ok" ? it.outcome !== "ok" : it.outcome === outcome));
    this.showAttempt(failed < 0 ? attempts.length - 1 : failed);
    new ResizeObserver(() => { this.paint(); this.graph.draw(); }).observe(section);
    matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => this.paint());
  }

  showAttempt(number) {
    const data = this.attempts[number];
    const hasManySizes = this.attempts.some((it) => it.world !== data.world);
    this.part("attempts").replaceChildren(...(this.attempts.length > 1 ? this.attempts : []).map((it, n) => {
      const size = hasManySizes ? `, ${it.world} rank${it.world === 1 ? "" : "s"}` : "";
      const button = element("button", "", `attempt ${n}${size}: ${it.outcome}`);
      button.setAttribute("aria-pressed", n === number);
      button.addEventListener("click", () => this.showAttempt(n));
      return button;
    }));
    this.model = new Model(data);
    this.part("waits").hidden = !data.nodes.length;
    const hasEdges = data.nodes.some((node) => node.waits_for.length);
    this.part("when").textContent = `at ${nameTime(data.waitedUntil ?? 0)}${hasEdges ? "" : "; no one rank is awaited"}`;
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
    this.part("labels").replaceChildren(...this.model.lanes.map((lane) => this.label(lane)));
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
    }
    return (lane.label = label);
  }

  unfold(fold) {
    this.model.toggle(fold);
    this.layOut();
    this.select(null);
    this.model.lanes.find((lane) => lane.fold === fold).label.focus({ preventScroll: true });
  }

  find(rank) {
    const lane = this.model.find(rank);
    if (!lane) return false;
    this.layOut();
    this.reveal(lane.bars.find((bar) => bar.isBad || bar.node) ?? lane.bars.at(-1) ?? { lane });
    return true;
  }

  paint() {
    if (!this.part("plot").clientWidth) return;
    new Painter(this.part("plot"), this.height, this).paintLanes();
    new Painter(this.part("axis"), AXIS_HEIGHT, this).paintAxis();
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
    const cause = time === undefined ? axis.length : axis.leave(time);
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

  // Under many lanes, the details stay in the window once the user has chosen something.
  select(selected, isChosen = true) {
    this.selected = selected;
    this.part("details").classList.toggle("pinned", Boolean(selected && isChosen && this.height > innerHeight / 2));
    this.part("details").replaceChildren(...describe(this.model, selected));
    this.paint();
  }

  reveal(item) {
    if (!item) return;
    if (item.to < this.from || item.from > this.to) this.pan((item.from - this.from) / (this.to - this.from) - 0.4);
    item.lane.label.scrollIntoView({ block: this.height > innerHeight / 2 ? "center" : "nearest" });
    this.select(item);
  }

  // Moves the selection along its lane, or to the nearest bar of another lane.
  step(along, across) {
    const lanes = this.model.lanes.filter((lane) => lane.bars.length);
    const now = this.selected?.label ? this.selected : null;
    if (now && along) return this.reveal(now.lane.bars[now.lane.bars.indexOf(now) + along]);
    const place = now ? now.from : (this.from + this.to) / 2;
    const distance = (bar) => (now?.link && bar.link === now.link ? -1 : Math.abs(bar.from - place));
    const lane = now ? lanes[lanes.indexOf(now.lane) + across] : lanes[0];
    return this.reveal(lane?.bars.reduce((best, bar) => (distance(bar) < distance(best) ? bar : best)));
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
    const offset = (time) => (place - this.axis.leave(time)) / pixel;
    const fault = lane.faults.find((it) => Math.abs(offset(it.time)) < 5);
    const isHit = (slack) => (bar) => Math.abs(y - middleOf(bar)) <= ROW / 2 && bar.from - slack <= place && place <= bar.to + slack;
    const isOnTheEnd = lane.end !== null && offset(lane.end) > 0 && offset(lane.end) < 64;
    return (fault && { lane, fault }) ?? lane.bars.findLast(isHit(0)) ?? (isOnTheEnd ? { lane } : lane.bars.findLast(isHit(3 * pixel)));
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
      if (event.key !== "Enter" || (/^\s*\d+\s*$/.test(field.value) && this.find(Number(field.value)))) return;
      field.setCustomValidity(`The ranks are 0 to ${this.model.data.world - 1}.`);
      field.reportValidity();
    });
    section.querySelectorAll("canvas").forEach((canvas) => this.followPointer(canvas));
  }

  followPointer(canvas) {
    let drag = null;
    canvas.addEventListener("pointerdown", (event) => {
      drag = { start: event.clientX, last: event.clientX, hasMoved: false };
      canvas.setPointerCapture(event.pointerId);
    });
    canvas.addEventListener("pointermove", (event) => {
      if (!drag) return void (canvas.style.cursor = this.itemAt(event) ? "pointer" : "");
      drag.hasMoved ||= Math.abs(event.clientX - drag.start) > 3;
      if (!drag.hasMoved) return;
      this.pan((drag.last - event.clientX) / canvas.clientWidth);
      drag.last = event.clientX;
    });
    canvas.addEventListener("pointerup", (event) => drag && !drag.hasMoved && this.select(this.itemAt(event)));
    canvas.addEventListener("lostpointercapture", () => (drag = null));
    // The wheel scrolls the page, until the user has clicked into the timeline.
    canvas.addEventListener("wheel", (event) => {
      const isSideways = Math.abs(event.deltaX) > Math.abs(event.deltaY);
      const isZooming = event.ctrlKey || event.metaKey || (this.part("chart").matches(":focus") && this.height < innerHeight * 0.8);
      if (!isSideways && !isZooming) return;
      event.preventDefault();
      if (isSideways) this.pan(event.deltaX / canvas.clientWidth);
      else this.zoom(Math.exp(clamp(event.deltaY * (event.deltaMode ? 16 : 1), -50, 50) / 150), this.placeAt(event));
    }, { passive: false });
  }
}
