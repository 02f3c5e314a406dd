// Saves a chart as a PNG file, with its heading, legend and notes.

import { element } from "dashboard/dom.js";

const [MARGIN, LINE, SWATCH, GAP] = [12, 20, 22, 16]; // pixels
const [FONT, HEADING_FONT] = ["12px system-ui, sans-serif", "bold 14px system-ui, sans-serif"];

export function saveImage(plot, titles, { legend, notes }) {
  const chart = plot.export().canvas;
  const { width: chartWidth, height: chartHeight } = plot.bbox;
  const canvas = element("canvas", {});
  const pen = canvas.getContext("2d");
  const widthOf = (text, font = FONT) => Object.assign(pen, { font }).measureText(text).width;

  const heading = titles.join(" · ");
  const entries = legend.map((entry) => ({ ...entry, width: SWATCH + widthOf(entry.label) }));
  const widths = [
    widthOf(heading, HEADING_FONT),
    ...entries.map(({ width }) => width),
    ...notes.map((note) => widthOf(note)),
  ];
  const width = Math.max(chartWidth, ...widths);
  const rows = inRows(entries, width);

  const scale = chart.width / chartWidth;
  canvas.width = scale * (width + 2 * MARGIN);
  canvas.height = scale * (chartHeight + (1 + rows.length + notes.length) * LINE + 2 * MARGIN);
  Object.assign(pen, { fillStyle: "white" }).fillRect(0, 0, canvas.width, canvas.height);
  pen.setTransform(scale, 0, 0, scale, scale * MARGIN, scale * MARGIN);
  const write = (text, x, y, fillStyle, font = FONT) =>
    Object.assign(pen, { font, fillStyle, textBaseline: "middle" }).fillText(text, x, y);

  write(heading, 0, LINE / 2, "#222", HEADING_FONT);
  pen.drawImage(chart, 0, LINE, chartWidth, chartHeight);
  const below = (line) => chartHeight + (line + 1.5) * LINE;
  rows.forEach((row, line) => {
    for (const { label, color, x } of row) {
      Object.assign(pen, { fillStyle: color }).fillRect(x, below(line) - 2, SWATCH - 6, 4);
      write(label, x + SWATCH, below(line), "#222");
    }
  });
  notes.forEach((note, line) => write(note, 0, below(rows.length + line), "#666"));

  const download = `${titles.join("-").replace(/[^\p{L}\p{N}_-]+/gu, "_")}.png`;
  element("a", { download, href: canvas.toDataURL() }).click();
}

function inRows(entries, width) {
  const rows = [];
  let x = Infinity;
  for (const entry of entries) {
    if (x + entry.width > width) {
      rows.push([]);
      x = 0;
    }
    rows.at(-1).push({ ...entry, x });
    x += entry.width + GAP;
  }
  return rows;
}
