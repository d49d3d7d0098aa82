// The wait-for graph. Waiters stand to the left of what they wait for, and a cycle is red.

class Graph {
  constructor(box, data, onPick) {
    Object.assign(this, { box, nodes: data.nodes });
    this.depths = [];
    this.nodes.forEach((_, index) => this.depthOf(index, new Set()));
    this.cards = this.nodes.map((node) => Graph.card(data, node, onPick));
    const columns = [...new Set(this.depths)].sort((a, b) => b - a);
    const inColumn = (depth) => this.cards.filter((_, index) => this.depths[index] === depth);
    this.svg = box.querySelector("svg");
    box.replaceChildren(...columns.map((depth) => element("div", "column", ...inColumn(depth))), this.svg);
    box.classList.toggle("looped", this.edges().some(([from, to]) => this.depths[from] !== this.depths[to] + 1));
  }

  static card(data, node, onPick) {
    const [size, first] = [sizeOf(node.ranks), node.ranks[0]?.[0]];
    const [frame] = data.table[node.site].frames;
    const card = element(
      "button", holds(data.culprits, first) ? "node culprit" : "node",
      element("b", "", size > 8 ? count(size, "rank") : nameRanks(node.ranks)),
      size > 8 && element("span", "brief muted", nameRanks(node.ranks).replace("ranks ", "")),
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
    this.svg.replaceChildren(...this.edges().map(([from, to]) => {
      const path = document.createElementNS(this.svg.namespaceURI, "path");
      path.setAttribute("d", this.route(from, to));
      path.classList.toggle("cycle", [from, to].every((it) => this.nodes[it].on_cycle));
      return path;
    }));
  }

  route(from, to) {
    const [a, b] = [from, to].map((index) => {
      const { offsetLeft: left, offsetTop: top, offsetWidth: width, offsetHeight: height } = this.cards[index];
      return { left, right: left + width, bottom: top + height, x: left + width / 2, y: top + height / 2 };
    });
    if (this.depths[from] === this.depths[to] + 1) {
      const [half, end] = [(a.right + b.left) / 2, b.left - 3];
      return `M${a.right} ${a.y}C${half} ${a.y} ${half} ${b.y} ${end} ${b.y}m-7 -5l7 5l-7 5`;
    }
    const [start, end] = [a.x + 24, b.x - 24];
    const low = Math.max(a.bottom, b.bottom) + (from === to ? 36 : 52);
    return `M${start} ${a.bottom}C${start} ${low} ${end} ${low} ${end} ${b.bottom + 3}m-5 7l5 -7l5 7`;
  }
}
