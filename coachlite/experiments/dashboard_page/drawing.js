// What one chart shows of a signal: its shapes, legend and notes, and the runs to hover over.

import { acrossSeeds, smoothed } from "dashboard/curves.js";
import { listed } from "dashboard/format.js";

const DOTS_UP_TO = 30; // a line with at most this many points gets a dot at each point

export const signalOf = (run, name) => run.details.signals.find((signal) => signal.name === name);

export function drawingOf(name, runs, view, colorOf) {
  const parts = [...Map.groupBy(runs, (run) => run.group)].flatMap(([group, members]) => {
    const seeds = seedsOf(name, members, view, colorOf);
    return view.grouped && seeds.length > 1 ? [ofGroup(group, seeds, members.length)] : seeds.map(ofRun);
  });
  const [lines, bands, seeds] = ["lines", "bands", "seeds"].map((key) => parts.flatMap((part) => part[key]));
  const lacking = runs.filter((run) => !signalOf(run, name)).map((run) => run.name);
  const notes = [
    name.startsWith("test_cut/") && "These evaluations were cut off before their episodes ended.",
    view.smoothing > 0 && `Smoothed over ${Math.round(view.smoothing * 100)}% of a run.`,
    !view.smoothing && seeds.some((seed) => seed.isSmoothed) && "A long log is drawn as means over its rows.",
    bands.length > 0 && "Thick: the interquartile mean of the seeds, in a band from lowest to highest.",
    lines.some((line) => line.isPartial) && "Dashed: where only some seeds have data.",
    lacking.length > 0 && `Not logged by ${listed(lacking)}.`,
  ];
  return {
    shapes: {
      bands,
      lines: lines.filter((line) => !line.isPartial),
      "dashed lines": lines.filter((line) => line.isPartial),
      dots: [...lines.flatMap(dotsOf), ...seeds.flatMap(unseenEnds)],
    },
    legend: parts.map(({ label, seeds }) => ({ label, color: seeds[0].color })),
    notes: notes.filter(Boolean),
    seeds,
    unit: view.by === "step" ? "steps" : "seconds",
  };
}

// For each run that has the signal, returns its `logged` points, their x values (`at`) and its smoothed `line`.
function seedsOf(name, members, view, colorOf) {
  const having = members.filter((run) => signalOf(run, name));
  const signals = having.map((run) => signalOf(run, name));
  const points = signals.map(({ logged, means }) => means ?? logged);
  const lines = smoothed(
    points.map((each) => ({ x: each[view.by], y: each.value })),
    view.smoothing,
  );
  return having.map((run, index) => {
    const { logged, means } = signals[index];
    const isSmoothed = view.smoothing > 0 || Boolean(means);
    return {
      name: run.name,
      color: colorOf(run),
      logged,
      at: logged[view.by],
      line: lines[index],
      isSmoothed,
    };
  });
}

function ofRun(seed) {
  const line = { ...seed.line, color: seed.color, width: 2, alpha: 1 };
  return { label: seed.name, lines: [line], bands: [], seeds: [seed] };
}

function ofGroup(group, seeds, size) {
  const [{ color }, groupLines] = [seeds[0], seeds.map((seed) => seed.line)];
  const curves = acrossSeeds(groupLines);
  return {
    label: `${group} (${seeds.length}${seeds.length < size ? ` of ${size}` : ""} seeds)`,
    lines: [
      ...groupLines.map((line) => ({ ...line, color, width: 1, alpha: curves.length ? 0.45 : 1 })),
      ...curves.map((curve) => ({ ...curve, color, width: 2.5, alpha: 1 })),
    ],
    bands: curves.map(({ x, low, high }) => ({
      color,
      x: [...x, ...x.toReversed()],
      y: [...low, ...high.toReversed()],
    })),
    seeds: seeds.map((seed) => ({ ...seed, groupLines })),
  };
}

const dotsOf = ({ x, y, color, alpha }) =>
  x.length > DOTS_UP_TO ? [] : x.map((at, index) => ({ x: at, y: y[index], color, alpha }));

// Smoothing shortens a line. Invisible dots at its true ends keep those steps on the axis, for the tooltip.
const unseenEnds = ({ at, line, color }) =>
  [0, -1].map((end) => ({ x: at.at(end), y: line.y.at(end), color, alpha: 0 }));
