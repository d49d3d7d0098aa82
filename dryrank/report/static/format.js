// Formatting ranks, times and sizes. Text only ever reaches the page through `element`.

function element(tag, className, ...children) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  made.append(...children.filter(Boolean));
  return made;
}

const clamp = (value, low, high) => Math.min(Math.max(value, low), high);
const count = (n, noun) => `${n.toLocaleString("en")} ${noun}${n === 1 ? "" : "s"}`;

// The median of the values above zero.
function median(values) {
  const ordered = values.filter((it) => it > 0).sort((a, b) => a - b);
  return ordered[ordered.length >> 1];
}

// A set of ranks is a list of spans, each [first, last, step].
const sizeOf = (spans) => spans.reduce((sum, [a, b, step]) => sum + Math.floor((b - a) / step) + 1, 0);
const holds = (spans, rank) => spans.some(([a, b, step]) => a <= rank && rank <= b && (rank - a) % step === 0);

function* ranksIn(spans) {
  for (const [first, last, step] of spans) for (let rank = first; rank <= last; rank += step) yield rank;
}

// Takes a rank as the page and the diagnosis write numbers: 9001, 9,001 or rank 9001.
function parseRank(text) {
  const digits = /^(?:rank)?\s*(\d+|\d{1,3}(?:[,._\s]\d{3})+)$/i.exec(text.trim())?.[1];
  return digits ? Number(digits.replace(/\D/g, "")) : NaN;
}

function nameRanks(spans, most = 4) {
  const parts = spans.slice(0, most).map(([a, b, step]) => {
    if (a === b) return `${a}`;
    if (step === 1) return `${a}-${b}`;
    return `${a}, ${a + step}, ${b > a + 2 * step ? "… " : ""}${b}`;
  });
  const rest = sizeOf(spans.slice(most));
  const more = rest ? ` and ${rest.toLocaleString("en")} more` : "";
  return `${sizeOf(spans) === 1 ? "rank" : "ranks"} ${parts.join(", ")}${more}`;
}

// Uses enough digits to tell the time from one that is `apart` away.
function nameTime(seconds, apart = seconds) {
  if (seconds === 0) return "0";
  const size = Math.abs(seconds);
  const [unit, factor] = size >= 1 ? ["s", 1] : size >= 1e-3 ? ["ms", 1e3] : size >= 1e-6 ? ["µs", 1e6] : ["ns", 1e9];
  const digits = clamp(Math.ceil(Math.log10(size / Math.abs(apart || seconds))) + 1, size < 1000 ? 3 : 5, 13);
  return `${Number((seconds * factor).toPrecision(digits))} ${unit}`;
}

const exactTime = (seconds) => nameTime(seconds, 1e-9);

function nameDuration(seconds) {
  if (seconds >= 7200) return `${Number((seconds / 3600).toPrecision(3))} h`;
  return seconds >= 120 ? `${Number((seconds / 60).toPrecision(3))} min` : nameTime(seconds);
}

function nameBytes(bytes) {
  const power = clamp(Math.floor(Math.log2(bytes || 1) / 10), 0, 4);
  return `${Number((bytes / 1024 ** power).toPrecision(4))} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

function sourceLine(frame) {
  const place = element("span", "muted", `${frame.file}:${frame.line}  `);
  return [place, frame.source ? element("span", "source", frame.source) : ""];
}
