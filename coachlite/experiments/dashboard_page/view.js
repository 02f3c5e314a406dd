// What the user has chosen. It is kept in the URL after the #, which also works in a saved page.
//
// `only` lists the chosen runs. If `only` is absent, every run that is not in `hide` is chosen.

const DEFAULTS = {
  filter: "",
  by: "step",
  smoothing: 0.05,
  grouped: true,
  hide: [],
  only: null,
  signals: null,
};
const MAX_SMOOTHING = 0.3;
const RETURNS = ["episode_return", "test/episode_return", "test_cut/episode_return"];

export function readView() {
  const address = new URLSearchParams(location.hash.slice(1));
  const list = (key) => (address.has(key) ? address.getAll(key).filter(Boolean) : DEFAULTS[key]);
  const smoothing = parseFloat(address.get("smoothing"));
  return {
    filter: address.get("filter") ?? DEFAULTS.filter,
    by: address.get("by") === "time" ? "time" : "step",
    smoothing: smoothing >= 0 ? Math.min(smoothing, MAX_SMOOTHING) : DEFAULTS.smoothing,
    grouped: address.get("grouped") !== "false",
    hide: list("hide"),
    only: list("only"),
    signals: list("signals"),
  };
}

// Updates the URL. Continuous typing or sliding adds only one entry to the browser's history.
export function changeView(changes) {
  const address = new URLSearchParams();
  for (const [key, value] of Object.entries({ ...readView(), ...changes })) {
    if (JSON.stringify(value) === JSON.stringify(DEFAULTS[key])) continue;
    for (const item of value.length === 0 ? [""] : [value].flat()) address.append(key, item);
  }
  const gradual = ["filter", "smoothing"].find((key) => key in changes) ?? null;
  history[gradual && history.state === gradual ? "replaceState" : "pushState"](gradual, "", `#${address}`);
}

export function passesFilter(view, run) {
  const text = `${run.name} ${run.environment} ${run.status}`.toLowerCase();
  return view.filter
    .toLowerCase()
    .split(/\s+/)
    .every((word) => text.includes(word));
}

export const isTicked = (view, run) =>
  view.only ? view.only.includes(run.name) : !view.hide.includes(run.name);

export const chosenRuns = (view, runs) =>
  runs.filter((run) => passesFilter(view, run) && isTicked(view, run));

export const withOrWithout = (list, names, isIn) =>
  isIn ? [...new Set([...list, ...names])] : list.filter((name) => !names.includes(name));

// Returns the changes to the view that tick or untick these runs.
export function ticking(view, runs, ticked) {
  const names = runs.map((run) => run.name);
  return view.only
    ? { only: withOrWithout(view.only, names, ticked) }
    : { hide: withOrWithout(view.hide, names, !ticked) };
}

export const signalNames = (runs) => [
  ...new Set(runs.flatMap((run) => run.details?.signals ?? []).map(({ name }) => name)),
];

export function chosenSignals(view, runs) {
  const names = signalNames(runs);
  const returns = RETURNS.filter((name) => names.includes(name));
  return view.signals ? [...new Set(view.signals)] : returns.length ? returns : names.slice(0, 1);
}
