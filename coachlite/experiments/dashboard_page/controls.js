// The lists and inputs that change the view.

import { byId, element, statusOf, swatch, updateChildren } from "dashboard/dom.js";
import { seedName } from "dashboard/format.js";
import {
  chosenSignals,
  isTicked,
  passesFilter,
  signalNames,
  ticking,
  withOrWithout,
} from "dashboard/view.js";

// On a narrow screen the controls are folded, so that the charts come first.
const narrow = matchMedia("(max-width: 860px)");
narrow.onchange = () => (byId("controls").open = !narrow.matches);
narrow.onchange();

export function showControls(scene, change) {
  showRuns(scene, change);
  showSignals(scene, change);
  const inputs = { filter: "value", by: "value", smoothing: "valueAsNumber", grouped: "checked" };
  for (const [key, property] of Object.entries(inputs)) {
    const input = byId(key);
    if (input[property] !== scene.view[key]) input[property] = scene.view[key];
    input.oninput = () => change({ [key]: input[property] });
  }
  byId("window").textContent = `${Math.round(scene.view.smoothing * 100)}%`;
}

function checkbox(state, onChange, ...children) {
  const input = element("input", {
    type: "checkbox",
    ...state,
    onchange: ({ target }) => onChange(target.checked),
  });
  return element("label", {}, input, ...children);
}

function showRuns({ view, runs, chosen, colorOf }, change) {
  const listed = runs.filter((run) => passesFilter(view, run));

  function box(text, members, hasSwatch, ...remarks) {
    const ticked = members.filter((run) => isTicked(view, run));
    const checked = ticked.length === members.length;
    const state = { checked, indeterminate: !checked && ticked.length > 0 };
    const color = hasSwatch && ticked.length ? colorOf(ticked[0]) : null;
    const name = element("span", { className: "name" }, text);
    return checkbox(state, (isOn) => change(ticking(view, members, isOn)), swatch(color), name, ...remarks);
  }

  function boxesOf([group, members]) {
    if (members[0].name === group) return [box(group, members, true, statusOf(members[0], "small"))];
    const seeds = members.map((run) => box(seedName(run), [run], !view.grouped, statusOf(run, "small")));
    for (const seed of seeds) seed.className = "seed";
    return [box(group, members, view.grouped), ...seeds];
  }

  updateChildren(byId("runs"), [...Map.groupBy(listed, (run) => run.group)].flatMap(boxesOf));
  byId("count").textContent = `${chosen.length} of ${runs.length} chosen`;
  byId("all").onclick = () => change(view.filter ? ticking(view, listed, true) : { hide: [], only: null });
  byId("none").onclick = () => change(view.filter ? ticking(view, listed, false) : { hide: [], only: [] });
}

function showSignals({ view, chosen }, change) {
  const shown = chosenSignals(view, chosen);
  const box = (name) =>
    checkbox(
      { checked: shown.includes(name) },
      (isOn) => change({ signals: withOrWithout(shown, [name], isOn) }),
      name,
    );
  updateChildren(byId("signals"), [...new Set([...signalNames(chosen), ...shown])].map(box));
}
