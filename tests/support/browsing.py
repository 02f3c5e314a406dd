"""Reading and driving the dashboard's page in Chromium. Whatever waits here waits for a state, not a time."""

import time
from pathlib import Path

PATIENCE_SECONDS = 60
FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
_PLOT = "Bokeh.index.roots.find((plot) => card.contains(plot.el))"


def open_saved(cli, page, view=""):
    cli("dashboard", "runs", "--out", "page.html")
    page.goto(f"{Path('page.html').absolute().as_uri()}#{view}")


def eventually(read, expected):
    deadline = time.monotonic() + PATIENCE_SECONDS
    while (found := read()) != expected and time.monotonic() < deadline:
        time.sleep(0.1)
    assert found == expected


def card(page, index=0):
    return page.locator("#charts section").nth(index)


def lines(chart, source="lines"):
    """The x and y of each, in the order of the legend. A group's curve follows its seeds'."""
    chart.locator(".legend li").first.wait_for()
    script = f"""(card, name) => {{
        const {{x, y}} = {_PLOT}.model.document.get_model_by_name(name).data;
        return x.map((each, index) => [each, y[index]]);
    }}"""
    return chart.evaluate(script, source)


def legend(chart):
    """Each label's colour."""
    chart.locator(".legend li").first.wait_for()
    script = "items => items.map((item) => [item.textContent, item.firstChild.style.backgroundColor])"
    return dict(chart.locator(".legend li").evaluate_all(script))


def hover(chart, x, y):
    """The lines of every tooltip on the page, with the pointer at this place in the data."""
    chart.locator(".legend li").first.wait_for()
    chart.scroll_into_view_if_needed()
    script = f"""(card, [x, y]) => {{
        const {{el, frame}} = {_PLOT}, corner = el.getBoundingClientRect();
        const place = [corner.x + frame.x_scale.compute(x), corner.y + frame.y_scale.compute(y)];
        return place.map((at) => at || 0);  // the scales give NaN until it is painted
    }}"""
    chart.page.mouse.move(*chart.evaluate(script, [x, y]))
    return chart.page.locator("[role=tooltip]:visible > *").all_text_contents()


def cells(page, section):
    script = "rows => rows.map((row) => [...row.cells].map((cell) => cell.textContent))"
    return page.locator(f"#{section} tr").evaluate_all(script)


def save(chart):
    """The file, and the texts that were written in it."""
    chart.page.evaluate("""() => {
        const canvas = CanvasRenderingContext2D.prototype, fillText = canvas.fillText;
        window.written = [];
        canvas.fillText = function (...all) { written.push(all[0]); fillText.apply(this, all); };
    }""")
    with chart.page.expect_download() as download:
        chart.get_by_role("button", name="Save").click()
    download.value.save_as(path := Path(download.value.suggested_filename))
    return path, chart.page.evaluate("written")
