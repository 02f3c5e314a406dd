// A chart for each chosen signal in each environment, since environments cannot share an axis.

import { Chart } from "dashboard/chart.js";
import { byId, element } from "dashboard/dom.js";
import { drawingOf, signalOf } from "dashboard/drawing.js";
import { chosenSignals } from "dashboard/view.js";

const charts = new Map(); // hidden charts are kept, so that they keep their zoom
const drawnFrom = new Map(); // each chart's inputs, so that only charts whose inputs changed are redrawn

export function showCharts({ view, chosen, colorOf }) {
  const read = chosen.filter((run) => run.details);
  const cards = chosenSignals(view, chosen).flatMap((signal) => {
    const having = [...byEnvironment(read)].filter(([, runs]) => runs.some((run) => signalOf(run, signal)));
    if (having.length)
      return having.map(([environment, runs]) => chartCard(signal, environment, runs, view, colorOf));
    if (!read.length || read.length < chosen.length) return [];
    return [
      element("section", {}, element("h2", {}, signal), element("p", {}, "No chosen run has logged this.")),
    ];
  });
  const holder = byId("charts");
  for (const card of [...holder.children]) if (!cards.includes(card)) card.remove();
  cards.forEach((card, index) => {
    if (holder.children[index] !== card) holder.insertBefore(card, holder.children[index] ?? null);
  });
}

// A seed that has not started has no preset yet, so it takes the environment of its group.
function byEnvironment(runs) {
  const ofGroup = (run) => runs.find((other) => other.group === run.group && other.environment)?.environment;
  return Map.groupBy(runs, (run) => run.environment || ofGroup(run) || "");
}

function chartCard(signal, environment, runs, view, colorOf) {
  const key = JSON.stringify([signal, environment]);
  const versions = runs.map((run) => [run.id, run.details.version, colorOf(run)]);
  const inputs = JSON.stringify([view.by, view.smoothing, view.grouped, versions]);
  if (!charts.has(key)) charts.set(key, new Chart(signal, environment));
  if (drawnFrom.get(key) !== inputs) charts.get(key).draw(drawingOf(signal, runs, view, colorOf));
  drawnFrom.set(key, inputs);
  return charts.get(key).card;
}
