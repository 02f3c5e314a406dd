// The maths of curves, as in results/curves.py. A line is {x, y}, with x ascending.

const MAX_POINTS = 400;
const SLACK = 0.05; // seeds whose ends differ by less than this share of their length count as equally long

const ascending = (a, b) => a - b;
const mean = (values) => values.reduce((sum, value) => sum + value, 0) / values.length;

export function interquartileMean(values) {
  const quarter = Math.floor(values.length / 4);
  return mean(values.toSorted(ascending).slice(quarter, values.length - quarter));
}

// A centred moving average of x and y, whose window is `share` of the longest line.
export function smoothed(lines, share) {
  const reach = (share * Math.max(...lines.map(({ x }) => x.at(-1)))) / 2;
  return lines.map(({ x, y }) => {
    let [from, to] = [0, 0];
    const windows = x.map((at, index) => {
      while (from < index && at - x[from] > reach) from++;
      while (to <= index || x[to] - at <= reach) to++;
      return [from, to];
    });
    const average = (column) => windows.map((window) => mean(column.slice(...window)));
    return { x: average(x), y: average(y) };
  });
}

// Returns the line's y at `at`. Beyond the line's ends, returns the y of the nearer end.
export function interpolate({ x, y }, at) {
  const right = x.findIndex((each) => each >= at);
  if (right <= 0 || x[right] === at) return y.at(right);
  return y[right - 1] + ((y[right] - y[right - 1]) * (at - x[right - 1])) / (x[right] - x[right - 1]);
}

export const valuesAt = (lines, at) =>
  lines.filter(({ x }) => x[0] <= at && at <= x.at(-1)).map((line) => interpolate(line, at));

// Returns the seeds' mean curves. Where only some seeds have data, the curve is marked `isPartial`.
// A new curve begins wherever a seed starts or ends, since the mean would otherwise jump there.
export function acrossSeeds(lines) {
  const edges = [...new Set(lines.flatMap(({ x }) => [x[0], x.at(-1)]))].sort(ascending);
  const allBegun = Math.max(...lines.map(({ x }) => x[0]));
  const firstEnd = Math.min(...lines.map(({ x }) => x.at(-1)));
  const whole = allBegun > firstEnd ? [] : [{ ...between(lines, allBegun, firstEnd), isPartial: false }];
  const partial = edges.slice(1).flatMap((to, index) => {
    const from = edges[index];
    const present = lines.filter(({ x }) => x[0] <= from && to <= x.at(-1));
    const isShown = present.length > 0 && present.length < lines.length && to - from > SLACK * edges.at(-1);
    return isShown ? [{ ...between(present, from, to), isPartial: true }] : [];
  });
  return [...whole, ...partial];
}

function between(lines, from, to) {
  let x = [...new Set(lines.flatMap((line) => line.x))]
    .filter((at) => from <= at && at <= to)
    .sort(ascending);
  if (x.length > MAX_POINTS) {
    const stride = (to - from) / (MAX_POINTS - 1);
    x = Array.from({ length: MAX_POINTS }, (_, index) => Math.min(from + index * stride, to));
  }
  const points = x.map((at) => ({ at, values: valuesAt(lines, at) }));
  return {
    x: points.map(({ at }) => at),
    y: points.map(({ values }) => interquartileMean(values)),
    low: points.map(({ values }) => Math.min(...values)),
    high: points.map(({ values }) => Math.max(...values)),
  };
}
