// Gives each chosen run or group a distinct colour. The same selection always gets the same colours.

const FIRST_TEN = "1f77b4 ff7f0e 2ca02c d62728 9467bd 8c564b e377c2 7f7f7f bcbd22 17becf".split(" ");
const LEVELS = Array.from({ length: 12 }, (_, level) => 22 * level);
const MAX_LUMINANCE = 195; // a lighter line is hard to see on white

const palette = FIRST_TEN.map((hex) => hex.match(/../g).map((byte) => parseInt(byte, 16)));
const distance = ([r, g, b], [red, green, blue]) =>
  2 * (r - red) ** 2 + 4 * (g - green) ** 2 + (b - blue) ** 2;
const candidates = LEVELS.flatMap((r) => LEVELS.flatMap((g) => LEVELS.map((b) => [r, g, b])))
  .filter(([r, g, b]) => 0.3 * r + 0.59 * g + 0.11 * b < MAX_LUMINANCE)
  .map((color) => ({ color, gap: Math.min(...palette.map((taken) => distance(color, taken))) }));

// Extends the palette as needed, each time with the colour that differs most from the earlier colours.
function colorAt(slot) {
  while (palette.length <= slot) {
    const { color } = candidates.reduce((best, each) => (each.gap > best.gap ? each : best));
    for (const each of candidates) each.gap = Math.min(each.gap, distance(each.color, color));
    palette.push(color);
  }
  return `rgb(${palette[slot].join(", ")})`;
}

// Colours are assigned by the runs' age, so that a run seldom changes colour when the selection changes.
// As few colours as possible are used, since the first ten are the easiest to tell apart.
export function coloring(view, runs, chosen) {
  const nameOf = (run) => (view.grouped ? run.group : run.name);
  const everyName = [...new Set(runs.toSorted((a, b) => a.arrival - b.arrival).map(nameOf))];
  const names = new Set(chosen.map(nameOf));
  const slots = Array(Math.ceil(names.size / FIRST_TEN.length) * FIRST_TEN.length).fill(null);
  const displaced = [];
  everyName.forEach((name, arrival) => {
    if (!names.has(name)) return;
    if (slots[arrival % slots.length] === null) slots[arrival % slots.length] = name;
    else displaced.push(name);
  });
  for (const name of displaced) slots[slots.indexOf(null)] = name;
  return (run) => (names.has(nameOf(run)) ? colorAt(slots.indexOf(nameOf(run))) : null);
}
