// A chart's one tooltip. It describes the logged point nearest to the pointer, and never interpolates.

import { interpolate, interquartileMean, valuesAt } from "dashboard/curves.js";
import { element } from "dashboard/dom.js";
import { counted, number } from "dashboard/format.js";

const GAP = 12; // pixels from the point
const LOGGED_DIGITS = 12;

export class Tooltip {
  #box = element("div", { role: "tooltip", hidden: true });
  #marker = element("div", { className: "marker", hidden: true });
  #holder;
  #frame;
  #pointer = null;
  seeds = [];

  // `plot` is Bokeh's view. Its frame has the scales from data to pixels.
  constructor(holder, plot) {
    [this.#holder, this.#frame] = [holder, plot.frame];
    holder.append(this.#marker, this.#box);
    holder.onpointermove = holder.onpointerdown = (event) => this.#pointAt(event);
    holder.onpointerleave = (event) => {
      if (event.pointerType !== "touch") this.#pointAt(null); // a tap also ends with this event
    };
    plot.repainted.connect(() => this.#pointAt(this.#pointer));
  }

  #pointAt(pointer) {
    this.#pointer = pointer;
    this.#show(pointer && this.#nearest(pointer));
  }

  #nearest({ clientX, clientY }) {
    const corner = this.#holder.getBoundingClientRect();
    const [pointerX, pointerY] = [clientX - corner.x, clientY - corner.y];
    if (!this.#frame.bbox.contains(pointerX, pointerY)) return null;
    let nearest = null;
    for (const seed of this.seeds) {
      seed.heights ??= seed.at.map((at) => interpolate(seed.line, at));
      seed.at.forEach((at, index) => {
        const [x, y] = [this.#frame.x_scale.compute(at), this.#frame.y_scale.compute(seed.heights[index])];
        const distance = Math.hypot(x - pointerX, y - pointerY);
        if (distance < (nearest?.distance ?? Infinity) && this.#frame.bbox.contains(x, y)) {
          nearest = { seed, index, x, y, distance };
        }
      });
    }
    return nearest;
  }

  #show(point) {
    this.#box.hidden = this.#marker.hidden = !point;
    if (!point) return;
    const { seed, index, x, y } = point;
    const { clientWidth: width, clientHeight: height } = this.#holder;
    this.#marker.style = `left: ${x}px; top: ${y}px; background: ${seed.color}`;
    this.#box.style = [
      x < width / 2 ? `left: ${x + GAP}px` : `right: ${width - x + GAP}px`,
      y < height / 2 ? `top: ${y + GAP}px` : `bottom: ${height - y + GAP}px`,
    ].join(";");
    const lines = linesAbout(seed, index).map((line) => element("div", {}, line));
    this.#box.replaceChildren(element("b", {}, seed.name), ...lines);
  }
}

function linesAbout({ logged, at, heights, isSmoothed, groupLines = [] }, index) {
  const [step, time, value, count] = ["step", "time", "value", "rows"].map((key) => logged[key][index]);
  const ofSeeds = valuesAt(groupLines, at[index]);
  const ofGroup = `${isSmoothed ? "Smoothed mean" : "Mean"} of ${counted(ofSeeds.length, "seed")}`;
  return [
    `Step ${number(step)}, at ${number(time, 4)} s`,
    `Value: ${number(value, LOGGED_DIGITS)}${count > 1 ? ` (mean of ${count} rows)` : ""}`,
    isSmoothed && `Smoothed: ${number(heights[index], 4)}`,
    ofSeeds.length > 1 && `${ofGroup}: ${number(interquartileMean(ofSeeds), 4)}`,
  ].filter(Boolean);
}
