// The page depends only on the URL and the runs, and is redrawn whenever either changes.

import { showCharts } from "dashboard/charts.js";
import { coloring } from "dashboard/colors.js";
import { showControls } from "dashboard/controls.js";
import { byId } from "dashboard/dom.js";
import { listed } from "dashboard/format.js";
import { showResults } from "dashboard/results.js";
import { showSettings } from "dashboard/settings.js";
import { LiveRuns, SavedRuns } from "dashboard/sources.js";
import { changeView, chosenRuns, chosenSignals, readView } from "dashboard/view.js";

const saved = JSON.parse(byId("saved").textContent);
const source = saved ? new SavedRuns(saved) : new LiveRuns(show);

function show() {
  const [view, runs] = [readView(), source.runs];
  const chosen = chosenRuns(view, runs);
  const scene = { view, runs, chosen, colorOf: coloring(view, runs, chosen) };
  source.want(chosen);
  document.body.classList.toggle("stale", source.isStale);
  byId("state").textContent = source.state;
  byId("notice").textContent = noticeOf(scene);
  showControls(scene, (changes) => {
    changeView(changes);
    show();
  });
  showCharts(scene);
  showResults(scene);
  showSettings(scene);
}

// Returns the notice that explains why runs or curves are missing from the page.
function noticeOf({ view, runs, chosen }) {
  const unread = chosen.filter((run) => !run.details).map((run) => run.name);
  const absent = (view.only ?? []).filter((name) => !runs.some((run) => run.name === name));
  if (!runs.length) return "Runs show here as they begin.";
  if (absent.length) return `The address names runs that are not here: ${listed(absent)}.`;
  if (!chosen.length) return view.filter ? "No chosen run matches the filter." : "No run is chosen.";
  if (unread.length) return `Reading ${listed(unread)}…`;
  if (chosenSignals(view, chosen).length) return "";
  return view.signals ? "No signal is chosen." : "The chosen runs have logged nothing yet.";
}

addEventListener("popstate", show);
show();
