// The settings in which the chosen runs differ, by the rule of `differing` in results/groups.py.

import { byId, element, table, updateChildren } from "dashboard/dom.js";

const GROUPS_SIDE_BY_SIDE = 4;

export function showSettings({ chosen }) {
  const runs = chosen.filter((run) => run.details?.settings.length);
  const parts = runs.length > 1 ? [element("h2", {}, "Settings that differ"), differences(runs)] : [];
  updateChildren(byId("settings"), parts);
}

// Maps each setting's key to its distinct values among the runs.
function valuesByKey(runs) {
  const pairs = Map.groupBy(
    runs.flatMap((run) => run.details.settings),
    ([key]) => key,
  );
  return new Map([...pairs].map(([key, each]) => [key, [...new Set(each.map(([, value]) => value))]]));
}

// A missing key counts as a difference, unless every run has the key's scope (see `scope_of` in groups.py).
function differingKeys(runs) {
  const scopes = runs.map((run) => new Set(run.details.settings.map(([, , scope]) => scope)));
  const rows = Map.groupBy(
    runs.flatMap((run) => run.details.settings),
    ([key]) => key,
  );
  const differs = ([[, first, scope], ...others]) =>
    others.some(([, value]) => value !== first) ||
    (others.length + 1 < runs.length && scopes.some((own) => !own.has(scope)));
  return [...rows].filter(([, each]) => differs(each)).map(([key]) => key);
}

function differences(runs) {
  const keys = differingKeys(runs);
  if (!keys.length) return element("p", {}, "None, apart from the seed.");
  const groups = [...Map.groupBy(runs, (run) => run.group)].map(([group, members]) => {
    const values = valuesByKey(members);
    return [group, ...keys.map((key) => values.get(key)?.join(" or ") ?? "–")];
  });
  const grid = [["", ...keys], ...groups];
  // The table is transposed if that makes it narrower.
  const isLong = groups.length > Math.max(keys.length, GROUPS_SIDE_BY_SIDE);
  const [header, ...rows] = isLong ? grid : grid[0].map((_, column) => grid.map((row) => row[column]));
  const cells = (row) => row.map((text, column) => element(column ? "td" : "th", {}, text));
  return table(
    header.map((text) => element("th", {}, text)),
    rows.map((row) => element("tr", {}, ...cells(row))),
  );
}
