// Names reach the page only as text nodes and as data, never as markup.
const POLL_MILLISECONDS = 2000;
const DOTS_UP_TO = 30;
const MAX_POINTS = 400;
const PALETTE = ["#1f77b4", "#ff7f0e", "#2ca02c", "#d62728", "#9467bd",
                 "#8c564b", "#e377c2", "#7f7f7f", "#bcbd22", "#17becf"];

const byId = (id) => document.getElementById(id);
const start = JSON.parse(byId("start").textContent);
let runs = start.runs;
const hiddenRuns = new Set(); // so that a new run is shown
let chosenSignals = null; // until the user chooses
const charts = new Map();

// Curves. `smoothed` and `acrossSeeds` follow curves.py.

const ascending = (a, b) => a - b;
const mean = (values) => values.reduce((sum, value) => sum + value, 0) / values.length;

function smoothed(lines, share) {
  const reach = (share * Math.max(...lines.map(({ x }) => x.at(-1)))) / 2;
  return lines.map((line) => {
    const windows = line.x.map((at) => [
      line.x.findIndex((x) => at - x <= reach),
      line.x.findLastIndex((x) => x - at <= reach) + 1,
    ]);
    const average = (column) => windows.map((window) => mean(column.slice(...window)));
    return { ...line, x: average(line.x), y: average(line.y) };
  });
}

function interpolate({ x, y }, at) {
  const right = x.findIndex((each) => each >= at);
  if (x[right] === at) return y[right];
  return y[right - 1] + ((y[right] - y[right - 1]) * (at - x[right - 1])) / (x[right] - x[right - 1]);
}

function acrossSeeds(lines) {
  const first = Math.max(...lines.map(({ x }) => x[0]));
  const last = Math.min(...lines.map(({ x }) => x.at(-1)));
  let x = [...new Set(lines.flatMap((line) => line.x))].filter((at) => first <= at && at <= last).sort(ascending);
  if (x.length > MAX_POINTS) {
    const stride = (last - first) / (MAX_POINTS - 1);
    x = Array.from({ length: MAX_POINTS }, (_, index) => Math.min(first + index * stride, last));
  }
  const sorted = x.map((at) => lines.map((line) => interpolate(line, at)).sort(ascending));
  const quarter = Math.floor(lines.length / 4);
  return {
    x,
    y: sorted.map((values) => mean(values.slice(quarter, values.length - quarter))),
    low: sorted.map((values) => values[0]),
    high: sorted.map((values) => values.at(-1)),
  };
}

// Charts.

const isGrouped = () => byId("grouped").checked;
const groups = () => Map.groupBy(runs, (run) => run.group);
const colors = { true: new Map(), false: new Map() }; // with and without grouping; a name keeps its colour

function colorOf(run) {
  const [given, name] = [colors[isGrouped()], isGrouped() ? run.group : run.name];
  if (!given.has(name)) given.set(name, PALETTE[given.size % PALETTE.length]);
  return given.get(name);
}

function shapesOf(signal) {
  const [lines, bands] = [[], []];
  for (const [group, members] of groups()) {
    const shown = members.filter((run) => !hiddenRuns.has(run.name) && Object.hasOwn(run.signals, signal));
    const raw = shown.map((run) => {
      const { [byId("by").value]: x, value: y } = run.signals[signal];
      return { name: run.name, color: colorOf(run), width: 2, alpha: 1, x, y };
    });
    const seeds = smoothed(raw, byId("smoothing").valueAsNumber);
    if (isGrouped() && seeds.length > 1) {
      const { x, y, low, high } = acrossSeeds(seeds);
      lines.push(...seeds.map((seed) => ({ ...seed, width: 1, alpha: 0.45 })));
      lines.push({ ...seeds[0], name: `${group} (${seeds.length} seeds)`, width: 2.5, x, y });
      bands.push({ color: seeds[0].color, x: [...x, ...x.toReversed()], y: [...low, ...high.toReversed()] });
    } else {
      lines.push(...seeds);
    }
  }
  const dots = lines
    .filter((line) => line.x.length <= DOTS_UP_TO)
    .flatMap((line) => line.x.map((x, index) => ({ ...line, x, y: line.y[index] })));
  return { lines, bands, dots };
}

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

function newChart(signal) {
  const holder = element("div");
  const section = element("section", {}, element("h2", {}, signal), holder);
  byId("charts").append(section);
  return { section, embedded: Bokeh.embed.embed_item(structuredClone(start.chart), holder) };
}

async function draw(signal, { embedded }) {
  const chart = (await embedded).roots[0].model;
  const [axis, unit] = [chart.document.get_model_by_name("x axis"), byId("by").selectedOptions[0].text];
  if (axis.axis_label !== unit) chart.reset.emit(); // a zoom in steps means nothing in seconds
  axis.axis_label = unit;
  for (const [name, rows] of Object.entries(shapesOf(signal))) {
    const source = chart.document.get_model_by_name(name);
    source.data = Object.fromEntries(source.columns().map((key) => [key, rows.map((row) => row[key])]));
  }
}

function signalNames() {
  return [...new Set(runs.flatMap((run) => Object.keys(run.signals)))];
}

function shownSignals() {
  const names = signalNames();
  const returns = names.filter((name) => name.endsWith("episode_return"));
  return chosenSignals ?? new Set(returns.length ? returns : names.slice(0, 1));
}

function showCharts() {
  const shown = shownSignals();
  for (const signal of shown) if (!charts.has(signal)) charts.set(signal, newChart(signal));
  for (const [signal, chart] of charts) {
    chart.section.hidden = !shown.has(signal);
    if (shown.has(signal)) draw(signal, chart);
  }
}

// Controls.

function checkbox(checked, onChange, ...children) {
  const input = element("input", { type: "checkbox", checked, onchange: ({ target }) => onChange(target.checked) });
  return element("label", {}, input, ...children);
}

function runBox(text, members, hasSwatch, remark) {
  const swatch = element("span", { className: "swatch" });
  if (hasSwatch) swatch.style.background = colorOf(members[0]);
  const choose = (checked) => members.forEach(({ name }) => hiddenRuns[checked ? "delete" : "add"](name));
  const isShown = members.some(({ name }) => !hiddenRuns.has(name));
  const status = element("small", { className: remark === "failed" ? "failed" : "" }, remark);
  return checkbox(isShown, choose, swatch, element("span", {}, text), status);
}

function groupBoxes([group, members]) {
  if (members[0].name === group) return [runBox(group, members, true, members[0].status)];
  const seeds = members.map((run) => runBox(run.name.slice(group.length + 1), [run], !isGrouped(), run.status));
  for (const seed of seeds) seed.className = "seed";
  return [runBox(group, members, isGrouped(), ""), ...seeds];
}

// Boxes that are as they should be stay, so that a refresh takes neither a click nor the focus.
function updateList(list, boxes) {
  boxes.forEach((box, index) => {
    const old = list.children[index];
    if (!old) list.append(box);
    else if (!old.isEqualNode(box)) old.replaceWith(box);
    else for (const key of ["checked", "onchange"]) old.firstChild[key] = box.firstChild[key];
  });
  while (list.children.length > boxes.length) list.lastChild.remove();
}

function show() {
  const shown = shownSignals();
  const signalBox = (name) => {
    const choose = (checked) => (chosenSignals = shown)[checked ? "add" : "delete"](name);
    return checkbox(shown.has(name), choose, name);
  };
  updateList(byId("signals"), signalNames().map(signalBox));
  updateList(byId("runs"), [...groups()].flatMap(groupBoxes));
  byId("window").value = `${Math.round(byId("smoothing").value * 100)}%`;
  byId("problems").textContent = runs.flatMap((run) => run.problems).join("\n");
  showCharts();
}

async function follow() {
  for (let version; ; await new Promise((resume) => setTimeout(resume, POLL_MILLISECONDS))) {
    try {
      const response = await fetch("runs.json", { cache: "no-cache" });
      if (response.headers.get("ETag") !== version) {
        [runs, version] = [await response.json(), response.headers.get("ETag")];
        show();
      }
      byId("state").textContent = runs.length ? "Following the runs" : "Waiting for a run";
    } catch {
      byId("state").textContent = "The server does not answer";
    }
  }
}

document.querySelector("aside").onchange = byId("smoothing").oninput = show;
show();
if (start.isLive) follow();
else byId("state").textContent = "A saved page";
