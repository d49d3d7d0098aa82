// The wait-for graph. Waiters come before what they wait for, and a cycle is red. Columns that do
// not fit side by side go on in the next row, which runs the other way, so that a ring closes.

const COLUMN_ROOM = 220; // the least width of a column with its gap

class Graph {
  constructor(box, data, onPick) {
    Object.assign(this, { box, nodes: data.nodes });
    this.depths = [];
    this.nodes.forEach((_, index) => this.depthOf(index, new Set()));
    this.cards = this.nodes.map((node) => Graph.card(data, node, onPick));
    const inColumn = (depth) => this.cards.filter((_, index) => this.depths[index] === depth);
    this.columns = [...new Set(this.depths)].sort((a, b) => b - a).map((depth) => element("div", "column", ...inColumn(depth)));
    this.svg = box.querySelector("svg");
    box.replaceChildren(...this.columns, this.svg);
  }

  static card(data, node, onPick) {
    const [size, first] = [sizeOf(node.ranks), node.ranks[0]?.[0]];
    const [frame] = data.table[node.site].frames;
    const card = element(
      "button", holds(data.culprits, first) ? "node culprit" : "node",
      element("b", "", size > 8 ? count(size, "rank") : nameRanks(node.ranks, 8)),
      size > 8 && element("span", "muted", nameRanks(node.ranks, 8).replace("ranks ", "")),
      element("span", "", node.text),
      frame && element("code", "", ...sourceLine(frame)),
    );
    card.title = [nameRanks(node.ranks, 12), frame?.source].filter(Boolean).join("\n");
    card.addEventListener("click", () => onPick(first));
    return card;
  }

  edges() { return this.nodes.flatMap((node, from) => node.waits_for.map((to) => [from, to])); }

  // The longest way to a node that waits for nobody, leaving out the edges that close a cycle.
  depthOf(index, above) {
    above.add(index);
    const onward = this.depths[index] === undefined ? this.nodes[index].waits_for.filter((it) => !above.has(it)) : [];
    this.depths[index] ??= Math.max(0, ...onward.map((it) => this.depthOf(it, above) + 1));
    above.delete(index);
    return this.depths[index];
  }

  draw() {
    this.arrange();
    const boxes = this.cards.map((card) => {
      const { offsetLeft: left, offsetTop: top, offsetWidth: width, offsetHeight: height, parentElement: column } = card;
      const [row, slot, floor] = [Number(column.style.gridRowStart), Number(column.style.gridColumnStart), column.offsetTop + column.offsetHeight];
      return { left, top, right: left + width, bottom: top + height, x: left + width / 2, y: top + height / 2, row, slot, floor };
    });
    this.svg.replaceChildren(...this.edges().map(([from, to]) => {
      const make = (tag) => document.createElementNS(this.svg.namespaceURI, tag);
      const [edge, shift] = [make("g"), this.nodes[to].waits_for.includes(from) ? (from < to ? -9 : 9) : 0];
      for (const shape of Graph.route(boxes[from], boxes[to], boxes, shift)) edge.appendChild(make("path")).setAttribute("d", shape);
      if (this.nodes[from].cut_off_from.includes(to)) edge.classList.add("cut");
      else edge.classList.toggle("cycle", [from, to].every((it) => this.nodes[it].on_cycle));
      return edge;
    }));
  }

  arrange() {
    const rows = Math.ceil(this.columns.length / Math.max(Math.floor(this.box.clientWidth / COLUMN_ROOM), 1));
    const perRow = Math.ceil(this.columns.length / rows) || 1;
    this.box.style.gridTemplateColumns = `repeat(${perRow}, minmax(0, 400px))`;
    this.columns.forEach((column, index) => {
      const [row, nth] = [Math.floor(index / perRow), index % perRow];
      column.style.gridArea = `${row + 1} / ${row % 2 ? perRow - nth : nth + 1}`;
    });
  }

  // Returns an edge's line and head. Neighbours are joined directly, and others through the gaps, so
  // that no edge passes behind a card.
  static route(a, b, boxes, shift) {
    const head = (x, y, dx, dy) => `M${x - 7 * dx - 5 * dy} ${y - 7 * dy - 5 * dx}L${x} ${y}l${5 * dy - 7 * dx} ${5 * dx - 7 * dy}`;
    if (a.row === b.row && Math.abs(a.slot - b.slot) === 1) {
      const [start, end] = a.slot < b.slot ? [a.right, b.left - 3] : [a.left, b.right + 3];
      const [half, from, to] = [(start + end) / 2, a.y + shift, b.y + shift];
      return [`M${start} ${from}C${half} ${from} ${half} ${to} ${end} ${to}`, head(end, to, b.slot - a.slot, 0)];
    }
    const isBetween = (it) => it.slot === a.slot && (it.y - a.y) * (it.y - b.y) < 0;
    if (a !== b && a.slot === b.slot && !boxes.some(isBetween)) {
      const [start, end] = a.y < b.y ? [a.bottom, b.top - 3] : [a.top, b.bottom + 3];
      return [`M${a.x + shift} ${start}V${end}`, head(a.x + shift, end, 0, Math.sign(b.y - a.y))];
    }
    const gap = 14 + 4 * (boxes.indexOf(b) % 3); // edges to different cards mostly keep apart
    const across = a.slot === b.slot ? "" : `V${a.floor + gap}H${b.left - gap}`;
    return [`M${a.left} ${a.y + 20}H${a.left - gap}${across}V${b.y - 20}H${b.left - 3}`, head(b.left - 3, b.y - 20, 1, 0)];
  }
}
