// The details of the selected call, compute, wait, fault or rank's end.

function describe(model, selected) {
  if (!selected) return [element("span", "muted", "Click an operation for its shapes, group and source line.")];
  const { lane } = selected;
  const factsOf = selected.call ? ofCall : selected.work ? ofCompute : selected.node ? ofWait : selected.fault ? ofFault : ofEnd;
  const [title, facts] = factsOf(model.data, selected);
  const list = element("dl");
  for (const [name, ...value] of facts.filter((fact) => fact[1])) {
    list.append(element("dt", "", name), element("dd", "", ...value));
  }
  const others = lane.isInner ? "" : lane.fold.size > 1 && `, which stands for ${count(lane.fold.size, "rank")}`;
  const standIn = lane.recorded !== lane.rank && `, which stands for rank ${lane.rank}`;
  return [element("b", "", title), element("span", "muted", ` on rank ${lane.recorded}`, others, standIn), list];
}

function ofCall(data, { call, label, lane }) {
  const whose = lane.isOwn ? "" : `rank ${lane.recorded}'s `;
  const group = data.groups[call.group];
  const name = group.default ? "default" : group.dimension ?? group.description ?? `"${group.name}"`;
  const site = data.table[call.site];
  const shapes = (call.shapes ?? []).slice(0, 12).map((shape) => `${call.dtype ?? ""}[${shape.join(", ")}]`);
  if (call.shapes?.length > shapes.length) shapes.push(`and ${call.shapes.length - shapes.length} more`);
  const options = [
    call.reduce_op && `op=${call.reduce_op}`,
    "root" in call && `root=${call.root}`,
    call.tag && `tag=${call.tag}`,
  ];
  return [label, [
    ["data", joined(shapes.join(", "), call.bytes && nameBytes(call.bytes), ...options)],
    [`${whose}peer`, !lane.isOwn && call.peer !== null && `rank ${call.peer}`],
    [`${group.default ? "" : whose}group`, joined(name, nameRanks(group.ranks, 8), group.backend)],
    ["time", timesOf(call)],
    ["called by", [site.via !== "torch" && site.via, site.library].filter(Boolean).join(" in ")],
    ["training", joined(call.step && `step ${call.step}`, call.after_step && `after step ${call.after_step}`, call.parameter ?? call.module)],
    ["marks", call.marks?.join(" > ")],
    ["source", ...sourceOf(site)],
    ["error", call.error],
  ]];
}

function timesOf({ posted, started, ended, error }) {
  const start = started === null ? "still queued" : started !== posted && `started at ${exactTime(started)}`;
  const length = ended - (started ?? posted);
  const end = ended === null ? "never ended" : length > 0 && `${error ? "failed after" : "took"} ${nameDuration(length)}`;
  return joined(`called at ${exactTime(posted)}`, start, end);
}

function ofCompute(data, { work, label, start, end }) {
  return [label, [
    ["stream", work.stream],
    ["time", joined(`from ${exactTime(start)}`, `took ${nameDuration(end - start)}`)],
    ["source", ...sourceOf(data.table[work.site])],
  ]];
}

function ofWait(data, { node, label, start, end }) {
  return [label, [
    ["time", joined(`from ${exactTime(start)}`, `for at least ${nameDuration(end - start)}`)],
    ["source", ...sourceOf(data.table[node.site])],
  ]];
}

function ofFault(data, { fault }) {
  return [`injected ${fault.kind}`, [
    ["fault", fault.fault],
    ["fired", joined(`at ${exactTime(fault.time)}`, fault.occasion)],
    ["source", ...(fault.location ? sourceLine(fault.location) : [])],
  ]];
}

function ofEnd(data, { lane }) {
  return [lane.status, [["time", lane.end !== null && `at ${exactTime(lane.end)}`], ["error", lane.error]]];
}

const joined = (...parts) => parts.filter(Boolean).join(" · ");
const isAtLine = (one) => (other) => one.file === other.file && one.line === other.line;
const linesOf = ({ frames, library_frame: inner }) => inner && !frames.some(isAtLine(inner)) ? [inner, ...frames] : frames;
const sourceOf = (site) => linesOf(site).slice(0, 6).flatMap((frame, n) => [...(n ? ["\n"] : []), ...sourceLine(frame)]);
