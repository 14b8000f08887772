// Names, keys and errors come from users' tables, so text only ever enters the page through textContent.

/** @typedef {Record<string, any>} Status The body of status.json. */
/** @typedef {{lag_seconds: number, read: number, written: number}} Point One second of history.json. */

const MAX_TABLES = 100;
const HEADLINES = {
  idle: "Keeping up",
  source: "MySQL is the bottleneck",
  decoding: "Decoding is the bottleneck",
  index: "The index is the bottleneck",
};

/** @type {(id: string) => HTMLElement} */
const byId = (id) => document.getElementById(id);
/** @type {(n: number) => string} */
const count = new Intl.NumberFormat("en", { maximumFractionDigits: 0 }).format;
/** @type {(n: number) => string} */
const compact = new Intl.NumberFormat("en", { notation: "compact", maximumFractionDigits: 1 }).format;
/** @type {(share: number) => string} */
const percent = (share) => `${Math.round(share * 100)}%`;

/** @type {(n: number) => string} */
function bytes(n) {
  const power = Math.min(4, Math.floor(Math.log2(Math.max(n, 1)) / 10));
  return `${+(n / 1024 ** power).toFixed(power ? 1 : 0)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

/** @type {(seconds: number) => string} */
function time(seconds) {
  if (seconds < 60) return `${+seconds.toFixed(seconds < 10 ? 1 : 0)} s`;
  const [size, unit, part, partUnit] =
    seconds < 3600 ? [60, "min", 1, "s"] : seconds < 86400 ? [3600, "h", 60, "min"] : [86400, "d", 3600, "h"];
  const rest = Math.floor((seconds % size) / part);
  return `${Math.floor(seconds / size)} ${unit}${rest ? ` ${rest} ${partUnit}` : ""}`;
}

/** Leaves unchanged text alone, so that it can be selected and copied.
 * @type {(node: Element, text: string) => void} */
function write(node, text) {
  if (node.textContent !== text) node.textContent = text;
}

/** @type {(tag: string, className: string, text?: string, label?: string) => HTMLElement} */
function element(tag, className, text = "", label = "") {
  const node = Object.assign(document.createElement(tag), { className, textContent: text });
  if (label) node.dataset.label = label;
  return node;
}

/** @type {(id: string, rows: HTMLElement[][]) => void} */
function fillRows(id, rows) {
  const body = byId(id);
  while (body.children.length > rows.length) body.lastChild.remove();
  rows.forEach((cells, at) => {
    const row = document.createElement("tr");
    row.append(...cells);
    if (!body.children[at]) body.append(row);
    else if (!body.children[at].isEqualNode(row)) body.children[at].replaceWith(row);
  });
}

/** @type {(id: string, value: string, caption: string, className?: string) => void} */
function figure(id, value, caption, className = "") {
  write(byId(id).querySelector("b"), value);
  write(byId(id).querySelector("span"), caption);
  byId(id).className = className;
}

/** @type {(status: Status) => void} */
function showVerdict(status) {
  const isStandby = status.role === "standby";
  const [health, tone] = !status.healthy ? ["Unhealthy", "bad"] : isStandby ? ["Standby", "busy"] : ["Healthy", "good"];
  showHealth(health, tone, status.alarm ? `Alarm: ${status.alarm}` : "");
  write(byId("bottleneck"), isStandby ? "Standing by" : status.running ? HEADLINES[status.bottleneck] : "Stopped");
  write(byId("evidence"), status.evidence);
  write(byId("next-step"), status.next_step);
  byId("advice").hidden = status.running && status.bottleneck === "idle";
  write(byId("checkpoint"), status.checkpoint ?? "none yet");
  write(byId("gtids"), status.gtids ?? "");
  byId("gtid-line").hidden = !status.gtids;
}

/** @type {(health: string, tone: string, notice: string) => void} */
function showHealth(health, tone, notice) {
  write(byId("health"), health);
  byId("health").className = `badge ${tone}`;
  write(byId("notice"), notice);
  byId("notice").hidden = !notice;
  document.title = `${health} · binlog2es`;
}

/** @type {(status: Status) => void} */
function showPipeline(status) {
  const { per_second: rate, time_shares: share } = status;
  /** @type {(id: string, value: string, caption: string, load: number, detail: string) => void} */
  const stage = (id, value, caption, load, detail) => {
    figure(id, value, caption, status.bottleneck === id ? "slow" : "");
    byId(id).querySelector("progress").value = load;
    write(byId(id).querySelector("small"), detail);
  };
  const copied = rate.rows_copied ? `, ${compact(rate.rows_copied)} rows/s copied` : " read";
  // A reader at the end of the log waits all the time, which is no load on MySQL.
  const waiting = ["source", "decoding"].includes(status.bottleneck) ? share.reader_waiting : 0;
  const waited = status.source_problem ? "Cannot be read" : waiting ? `Waited for ${percent(waiting)}` : "Not the limit";
  stage("source", `${bytes(rate.bytes_read)}/s`, `binlog${copied}`, waiting, waited);
  const working = `Working ${percent(share.reader_working)}`;
  stage("decoding", `${count(rate.changes_read)}/s`, "changes read", share.reader_working, working);
  const memory = `${bytes(status.queue_bytes)} of ${bytes(status.memory_limit)}`;
  stage("queue", count(status.waiting), "changes waiting", status.queue_bytes / (status.memory_limit || 1), memory);
  const busy = `Busy ${percent(share.index_busy)}, ${status.in_flight} of ${status.concurrency} requests`;
  const written = `${count(rate.documents_written)}/s`;
  const isStuck = status.index_problem && !rate.documents_written;
  stage("index", written, "documents written", share.index_busy, isStuck ? "Taking no writes" : busy);
}

/** @type {(status: Status) => void} */
function showFigures(status) {
  const { lag_seconds: lag, drain_seconds: drain, purge_margin_seconds: margin } = status;
  figure("lag", time(lag), `${bytes(status.lag_bytes)} of binlog`, lag > status.lag_alarm_seconds ? "bad" : "");
  if (status.role !== "active") figure("drain", "–", "not writing");
  else if (drain === null) figure("drain", "Not draining", "the backlog is not shrinking", "warn");
  else figure("drain", drain ? time(drain) : "Caught up", drain ? "at the present pace" : "no backlog");
  const saved = status.writes_saved / (status.changes_read + status.rows_copied || 1);
  figure("saved", percent(saved), `${compact(status.writes_saved)} superseded`);
  if (margin === null) figure("purge", "–", "no binlog expiry is known");
  else figure("purge", time(margin), `binlog is kept ${time(status.retention_seconds)}`, margin < lag ? "bad" : "");
}

/** @type {(table: Record<string, any>) => HTMLElement} */
function stateCell({ paused, copy }) {
  const cell = element("td", "");
  if (paused !== null) {
    cell.append(element("span", "badge bad", "Paused"), element("small", "", paused));
  } else if (copy) {
    const total = Math.max(copy.estimated_rows, copy.rows, 1);
    cell.append(
      element("span", "badge busy", "Copying"),
      element("small", "", `${compact(copy.rows)} of about ${compact(total)} rows`),
      Object.assign(element("progress", ""), { value: copy.rows / total }),
    );
  } else {
    cell.append(element("span", "badge good", "Following"));
  }
  return cell;
}

/** @type {(status: Status) => void} */
function showLists({ tables, letters, dead_letters: dead }) {
  /** @type {(table: Record<string, any>) => number} */
  const urgency = (table) => 4 * (table.paused !== null) + 2 * (table.dead_letters > 0) + (table.copy !== null);
  const shown = tables.toSorted((a, b) => urgency(b) - urgency(a)).slice(0, MAX_TABLES);
  const rest = shown.length < tables.length ? `; the first ${MAX_TABLES} are shown, those in trouble first` : "";
  write(byId("table-count"), `${count(tables.length)} followed${rest}`);
  fillRows("tables", shown.map((table) => [
    element("td", "name", table.table),
    element("td", "name", table.index, "Index"),
    stateCell(table),
    element("td", "number", count(table.waiting), "Waiting"),
    element("td", "number", count(table.written), "Written"),
    element("td", table.dead_letters ? "number bad" : "number", count(table.dead_letters), "Dead letters"),
  ]));

  const part = letters.length < dead ? `${letters.length} of ${count(dead)}` : count(dead);
  write(byId("letter-count"), dead ? `${part} listed. Mend the cause, then run "binlog2es dead-letters retry"` : "None");
  byId("letter-table").hidden = !letters.length;
  fillRows("letters", letters.map((letter) => [
    element("td", "name", letter.table),
    element("td", "name", letter.key, "Key"),
    element("td", "", letter.error),
  ]));
}

/** The smallest round number that is at least `value`. Its half is round too, for the middle grid line.
 * @type {(value: number) => number} */
function roundUp(value) {
  const unit = 10 ** Math.floor(Math.log10(value));
  return unit * [1, 1.2, 1.6, 2, 3, 4, 6, 8, 10].find((step) => step * unit >= value);
}

/** @type {(id: string, series: Record<string, number[]>, format: (n: number) => string, alarm?: number) => void} */
function drawChart(id, series, format, alarm = Infinity) {
  const svg = byId(id);
  /** @type {(tag: string, attributes: Record<string, string | number>, text?: string) => void} */
  const draw = (tag, attributes, text = "") => {
    const node = svg.appendChild(document.createElementNS(svg.namespaceURI, tag));
    for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
    node.textContent = text;
  };
  const lines = Object.values(series);
  const top = roundUp(Math.max(2, ...lines.flat()));
  const seconds = Math.max(1, Math.ceil(lines[0].length / 60)) * 60;
  const [left, right, bottom] = [42, svg.clientWidth, svg.clientHeight - 22];
  /** @type {(age: number) => number} */
  const x = (age) => right - (age / seconds) * (right - left);
  /** @type {(value: number) => number} */
  const y = (value) => bottom - (value / top) * (bottom - 6);

  svg.replaceChildren();
  for (const value of [0, top / 2, top]) {
    draw("line", { x1: left, x2: right, y1: y(value), y2: y(value) });
    draw("text", { x: left - 8, y: y(value) + 4, "text-anchor": "end" }, format(value));
  }
  draw("text", { x: left, y: bottom + 18 }, `${time(seconds)} ago`);
  draw("text", { x: right, y: bottom + 18, "text-anchor": "end" }, "now");
  if (alarm <= top) {
    draw("line", { class: "bad", x1: left, x2: right, y1: y(alarm), y2: y(alarm) });
    draw("text", { class: "bad", x: left + 4, y: y(alarm) - 5 }, "alarm");
  }
  for (const [name, values] of Object.entries(series).filter(([, values]) => values.length)) {
    const points = values.map((value, at) => `${x(values.length - 1 - at)},${y(value)}`).join(" ");
    draw("polygon", { class: name, points: `${x(values.length - 1)},${bottom} ${points} ${right},${bottom}` });
    draw("polyline", { class: name, points });
    draw("circle", { class: name, cx: right, cy: y(values.at(-1)), r: 4 });
  }
}

/** @type {(path: string) => Promise<any>} */
async function load(path) {
  const response = await fetch(path, { signal: AbortSignal.timeout(5000) });
  if (!response.ok) throw new Error(`${path} answered ${response.status}`);
  return response.json();
}

/** @type {() => Promise<void>} */
async function refresh() {
  /** @type {[Status, Point[]] | null} */
  const answers = await Promise.all([load("status.json"), load("history.json")]).catch(() => null);
  setTimeout(() => requestAnimationFrame(refresh), 1000); // A hidden tab gets no frames, so it stops asking.
  document.body.classList.toggle("stale", !answers);
  if (!answers) return showHealth("No answer", "bad", "The process does not answer. The figures below are its last.");

  const [status, history] = answers;
  document.querySelector("main").hidden = false;
  for (const show of [showVerdict, showPipeline, showFigures, showLists]) show(status);
  const lag = history.map((point) => point.lag_seconds);
  drawChart("lag-chart", { lag }, (seconds) => `${compact(seconds)} s`, status.lag_alarm_seconds);
  drawChart("rate-chart", { read: history.map((p) => p.read), written: history.map((p) => p.written) }, compact);
}

refresh();
