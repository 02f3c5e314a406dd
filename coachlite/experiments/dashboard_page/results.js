// How each chosen run ended: its status and why, its score and KPIs, and what `diagnose` finds.

import { interquartileMean } from "dashboard/curves.js";
import { byId, element, statusOf, table, updateChildren } from "dashboard/dom.js";
import { number, seedName } from "dashboard/format.js";

const NOTE =
  "The score is the last evaluation's mean return or, for a group, the interquartile mean of finished seeds.";
const KPI_NOTE = " The same goes for each KPI.";
const CUT_NOTE = " A cut score comes from episodes that did not end, and is left out of its group's.";

const marked = (run, value) => number(value) + (run.isCut && value !== null ? " (cut)" : "");
const numberCell = (text, tag = "td") => element(tag, { className: "number" }, text);
const kpiCell = (name, text) => element("td", { className: "number kpi", dataset: { name } }, text);
const kpiOf = (run, name) => new Map(run.kpis).get(name) ?? null;
const remarksCell = (remarks, tag = "td") => element(tag, { className: "remarks" }, ...remarks);

export function showResults({ chosen }) {
  const kpis = [...new Set(chosen.flatMap((run) => run.kpis.map(([name]) => name)))];
  const header = [
    element("th", {}, "Run"),
    element("th", {}, "Status"),
    numberCell("Steps", "th"),
    numberCell("Score", "th"),
    ...kpis.map((name) => element("th", { className: "number kpi" }, name)),
    remarksCell(["Reason and findings"], "th"),
  ];
  const rows = [...Map.groupBy(chosen, (run) => run.group)].flatMap(([group, members]) =>
    members.length > 1
      ? [groupRow(group, members, kpis), ...members.map((run) => runRow(run, seedName(run), "seed", kpis))]
      : [runRow(members[0], members[0].name, "", kpis)],
  );
  const note = NOTE + (kpis.length ? KPI_NOTE : "") + (chosen.some((run) => run.isCut) ? CUT_NOTE : "");
  const parts = [
    element("h2", {}, "Results"),
    table(header, rows),
    element("p", { className: "note" }, note),
  ];
  updateChildren(byId("results"), chosen.length ? parts : []);
}

function overSeeds(values) {
  const known = values.filter((value) => value !== null);
  return known.length ? interquartileMean(known) : null;
}

function groupRow(group, members, kpis) {
  const finished = members.filter((run) => run.status === "finished");
  const whole = finished.filter((run) => !run.isCut);
  const cells = [
    element("th", {}, group),
    element("td", {}, element("small", {}, `${finished.length} of ${members.length} finished`)),
    numberCell(""),
    numberCell(number(overSeeds(whole.map((run) => run.score)))),
    ...kpis.map((name) => kpiCell(name, number(overSeeds(whole.map((run) => kpiOf(run, name)))))),
    remarksCell([]),
  ];
  return element("tr", { className: "group" }, ...cells);
}

function runRow(run, name, className, kpis) {
  const hasFailed = ["failed", "killed"].includes(run.status);
  const remarks = [
    ...(run.reason ? [element("p", { className: hasFailed ? "problem" : "note" }, run.reason)] : []),
    ...(run.details?.problems ?? []).map((problem) => element("p", { className: "problem" }, problem)),
    ...(run.details?.diagnosis ? findingsOf(run.details.diagnosis) : []),
  ];
  // The logs may be ahead of the summary, which is written only at checkpoints.
  const steps = Math.max(run.steps, ...(run.details?.signals ?? []).map(({ logged }) => logged.step.at(-1)));
  const cells = [
    element("th", {}, name),
    statusOf(run, "td"),
    numberCell(number(steps)),
    numberCell(marked(run, run.score)),
    ...kpis.map((kpi) => kpiCell(kpi, marked(run, kpiOf(run, kpi)))),
  ];
  return element("tr", { className }, ...cells, remarksCell(remarks));
}

function findingsOf({ findings, unchecked }) {
  const folded = (className, summary, lines) =>
    element(
      "details",
      { className },
      element("summary", {}, summary),
      ...lines.map((line) => element("p", {}, line)),
    );
  const found = findings.map(({ team, summary, evidence, remedy }) =>
    folded("finding", team ? `Team ${team}: ${summary}` : summary, [evidence, remedy]),
  );
  if (unchecked.length) {
    const remark = findings.length ? "Some checks could not be made" : "No findings, but not all was checked";
    return [...found, folded("note", remark, unchecked)];
  }
  return findings.length ? found : [element("p", { className: "note" }, "No findings")];
}
