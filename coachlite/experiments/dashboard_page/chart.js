// One card: a heading, Bokeh's plot, and a legend.

import { byId, element, swatch, updateChildren } from "dashboard/dom.js";
import { saveImage } from "dashboard/image.js";
import { Tooltip } from "dashboard/tooltip.js";

export class Chart {
  #legend = element("ul", { className: "legend" });
  #notes = element("p", { className: "note" });
  #plot; // a promise of Bokeh's view
  #tooltip;
  #drawing;

  constructor(signal, environment) {
    const holder = element("div", { className: "plot" });
    const save = async () =>
      saveImage(await this.#plot, [signal, environment].filter(Boolean), this.#drawing);
    const heading = [
      element("h2", {}, signal),
      element("small", {}, environment),
      element("button", { onclick: save }, "Save"),
    ];
    this.card = element(
      "section",
      {},
      element("div", { className: "heading" }, ...heading),
      holder,
      this.#legend,
      this.#notes,
    );
    // Bokeh measures the element that holds the plot, so wait until the caller has added the card to the page.
    this.#plot = Promise.resolve()
      .then(() => Bokeh.embed.embed_item(JSON.parse(byId("chart").textContent), holder))
      .then(({ roots: [plot] }) => {
        this.#tooltip = new Tooltip(holder, plot);
        return plot;
      });
  }

  async draw(drawing) {
    this.#drawing = drawing;
    const plot = await this.#plot;
    const named = (name) => plot.model.document.get_model_by_name(name);
    // The zoom is reset when the x axis changes between steps and seconds.
    if (named("x axis").axis_label !== drawing.unit) plot.model.reset.emit();
    named("x axis").axis_label = drawing.unit;
    for (const [name, rows] of Object.entries(drawing.shapes)) {
      const source = named(name);
      source.data = Object.fromEntries(source.columns().map((key) => [key, rows.map((row) => row[key])]));
    }
    this.#tooltip.seeds = drawing.seeds;
    updateChildren(
      this.#legend,
      drawing.legend.map(({ label, color }) => element("li", {}, swatch(color), label)),
    );
    this.#notes.textContent = drawing.notes.join(" ");
  }
}
