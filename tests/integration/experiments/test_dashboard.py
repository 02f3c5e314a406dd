"""The dashboard, in Chromium."""

import http.client
import shutil
import signal
import subprocess
from pathlib import Path
from urllib.parse import urlsplit

import numpy as np
import pytest
from made_runs import AWKWARD_NAMES, make_run, make_seeds
from playwright.sync_api import expect, sync_playwright
from support import COMMAND

from coachlite.experiments.results.groups import find_groups
from coachlite.experiments.results.plot import draw

pytestmark = pytest.mark.system("chromium")

FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
# By name, the x and y of each line in the chart that was made first, second and so on.
LINES = """(chart) => {
    const {name, x, y} = Bokeh.documents[chart]?.get_model_by_name("lines").data ?? {name: []};
    return Object.fromEntries(name.map((each, index) => [each, [x[index], y[index]]]));
}"""
# Where a point of the first chart is on the screen.
POSITION = """([x, y]) => {
    const chart = Bokeh.index.roots[0], corner = chart.el.getBoundingClientRect();
    return [corner.x + chart.frame.x_scale.compute(x), corner.y + chart.frame.y_scale.compute(y)];
}"""

expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=FLAGS)


@pytest.fixture
def page(browser):
    """It must raise no error, open no dialog, and ask for nothing from elsewhere."""
    page, faults, requests = browser.new_page(), [], []
    page.on("pageerror", lambda error: faults.append(error))
    page.on("dialog", lambda dialog: (faults.append(dialog), dialog.dismiss()))
    page.on("request", lambda request: requests.append(request.url))
    yield page
    home = urlsplit(page.url)[:2]
    page.close()
    assert faults == []
    assert {urlsplit(url)[:2] for url in requests} == {home}


def wait_for_lines(page, expected, chart=0):
    same = (
        f"expected => JSON.stringify(Object.entries(({LINES})({chart})).sort()) == JSON.stringify(expected)"
    )
    page.wait_for_function(same, arg=[list(item) for item in sorted(expected.items())], polling=100)


def open_saved(cli, page):
    cli("dashboard", "runs", "--out", "page.html")
    page.goto(Path("page.html").absolute().as_uri())


def test_a_saved_page_chooses_groups_and_smooths_as_plot_does(cli, page):
    rng = np.random.default_rng(0)
    make_seeds("runs/ppo", returns=[rng.normal(size=length) for length in (450, 500, 500, 600, 480)])
    make_run("runs/solo", [1, 3], signals={"loss": [4, 5]})
    open_saved(cli, page)

    page.get_by_label("Smoothing").fill("0.2")
    page.wait_for_function(f"({LINES})(0)['ppo (5 seeds)']?.[0][0] > 300")
    plotted = draw(find_groups(["runs/ppo"]), [], "step", 0.2).axes[0].lines[0].get_xydata().T
    np.testing.assert_allclose(page.evaluate(LINES, 0)["ppo (5 seeds)"], plotted, atol=1e-4)

    page.get_by_label("Group seeds").uncheck()
    page.wait_for_function(f"Object.keys(({LINES})(0)).length == 6")
    page.get_by_label("ppo").uncheck()
    wait_for_lines(page, {"solo": [[100, 200], [1, 3]]})
    page.get_by_label("loss").check()
    page.get_by_label("Plot by").select_option("time")
    wait_for_lines(page, {"solo": [[1, 2], [4, 5]]}, chart=1)
    page.get_by_label("episode_return").uncheck()
    expect(page.locator("section:visible h2")).to_have_text(["loss"])


@pytest.mark.slow
def test_names_stay_text_in_lists_titles_and_tooltips(cli, page):
    names, signal_name = [*AWKWARD_NAMES, "__proto__"], "</script><!--$$x$$"
    for height, name in enumerate(names):
        make_run(f"runs/{name}", signals={signal_name: [height] * 2})
    open_saved(cli, page)
    wait_for_lines(page, {name: [[100, 200], [height] * 2] for height, name in enumerate(names)})
    expect(page.locator("section h2")).to_have_text([signal_name])
    expect(page.locator("#runs label span:nth-of-type(2)")).to_have_text(sorted(names))
    page.wait_for_function("Bokeh.index.roots[0].model.y_range.end > 8")
    for height, name in enumerate(names):
        page.mouse.move(*page.evaluate(POSITION, [150, height]))
        expect(page.locator(".bk-tooltip-row-value").first).to_have_text(name)


@pytest.fixture
def server():
    Path("runs").mkdir()
    arguments = [*COMMAND, "dashboard", "runs", "--port=0"]
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            process.address = process.stdout.readline().strip()
            yield process
        finally:
            process.kill()


@pytest.mark.slow
def test_the_server_follows_new_runs_new_rows_and_logs_cut_back(server, page):
    assert server.address.startswith("http://127.0.0.1:")
    page.goto(server.address)
    expect(page.locator("#state")).to_have_text("Waiting for a run")

    metrics = make_run("runs/first", [1, 2], status="running").path / "metrics.csv"
    wait_for_lines(page, {"first": [[100, 200], [1, 2]]})
    before = metrics.read_text()
    metrics.write_text(before + "300,3.0,train,3,100\n400,4.0,train,4")
    make_run("runs/second", [7])
    wait_for_lines(page, {"first": [[100, 200, 300], [1, 2, 3]], "second": [[100], [7]]})
    metrics.write_text(before + "250,2.5,train,9,50\n")
    Path("runs/second/metrics.csv").write_text("spoiled\n")
    wait_for_lines(page, {"first": [[100, 200, 250], [1, 2, 9]]})
    expect(page.get_by_role("alert")).to_contain_text("second/metrics.csv")

    connection = http.client.HTTPConnection(urlsplit(server.address).netloc)
    connection.request("GET", "/runs.json", headers={"Host": "elsewhere.test"})
    assert connection.getresponse().status == 404

    server.send_signal(signal.SIGINT)
    assert (server.communicate(timeout=30), server.returncode) == (("", ""), 0)
    expect(page.locator("#state")).to_have_text("The server does not answer")
