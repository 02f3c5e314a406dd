"""The dashboard, in Chromium."""

import dataclasses
import http.client
import itertools
import re
import shutil
import signal
import subprocess
from pathlib import Path
from urllib.parse import urlencode, urlsplit

import numpy as np
import pytest
from browsing import FLAGS, PATIENCE_SECONDS, card, cells, eventually, hover, legend, lines, open_saved, save
from made_runs import AWKWARD_NAMES, make_run, make_seeds, set_kpis
from matplotlib.image import imread
from playwright.sync_api import expect, sync_playwright
from running import COMMAND, TESTS

from coachlite.experiments.diagnosis.findings import diagnose
from coachlite.experiments.results.groups import find_groups
from coachlite.experiments.results.plot import draw

pytestmark = pytest.mark.system("chromium")

expect.set_options(timeout=1000 * PATIENCE_SECONDS)


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=FLAGS)


@pytest.fixture
def page(browser):
    """It must raise no error, open no dialog, and ask for nothing from elsewhere."""
    page, faults, requests = browser.new_page(), [], []
    page.set_default_timeout(1000 * PATIENCE_SECONDS)
    page.on("pageerror", lambda error: faults.append(error))
    page.on("console", lambda message: "Content Security" in message.text and faults.append(message.text))
    page.on("dialog", lambda dialog: (faults.append(dialog), dialog.dismiss()))
    page.on("request", lambda request: requests.append(request.url))
    yield page
    home = urlsplit(page.url)[:2]
    page.close()
    assert faults == []
    assert {urlsplit(url)[:2] for url in requests} == {home}


@pytest.fixture
def server():
    """It is given no folder, and ./experiments does not exist."""
    arguments = [*COMMAND, "dashboard", "--port=0"]
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            process.address = process.stdout.readline().strip()
            yield process
        finally:
            process.kill()


def box(page, name):
    return page.get_by_role("checkbox", name=re.compile(rf"^{name}( finished)?$"))


def channels(color):
    return np.array(re.findall(r"\d+", color), int)


# Charts


def test_a_saved_page_chooses_groups_and_smooths_as_plot_does(cli, page):
    rng = np.random.default_rng(0)
    make_seeds("runs/ppo", returns=[rng.normal(size=length) for length in (450, 500, 500, 600, 480)])
    make_run("runs/solo", [1, 3], signals={"loss": [4, 5]})
    open_saved(cli, page)

    page.get_by_label("Smoothing").fill("0.2")
    expect(card(page)).to_contain_text("Smoothed over 20%")
    plotted = draw(find_groups(["runs/ppo"]), [], "step", 0.2).axes[0].lines[0].get_xydata().T
    np.testing.assert_allclose(lines(card(page))[5], plotted, atol=1e-4)

    page.get_by_label("Group seeds").uncheck()
    expect(page.locator(".legend li")).to_have_count(6)
    box(page, "ppo").uncheck()
    eventually(lambda: lines(card(page)), [[[100, 200], [1, 3]]])
    box(page, "loss").check()
    page.get_by_label("Plot by").select_option("time")
    box(page, "episode_return").uncheck()
    expect(page.locator("#charts h2")).to_have_text(["loss"])
    eventually(lambda: lines(card(page)), [[[1, 2], [4, 5]]])


@pytest.mark.slow
def test_one_tooltip_gives_a_logged_step_and_value_and_names_the_smoothed_one(cli, page):
    spike = [177.5] * 5 + [236] + [177.5] * 5
    make_seeds("runs/ppo", returns=[spike, [0] * 11], evaluations=[[8], []])
    steps = 12_345_678 + 7 * np.arange(1000)  # too many to draw, and too long to round
    rows = "".join(f"{step},1.5,loss,{step % 1013}.000125\n" for step in steps)
    (make_run("runs/long").path / "signals.csv").write_text(f"step,wall_time,name,value\n{rows}")
    open_saved(cli, page, "smoothing=0.2&signals=episode_return&signals=test/episode_return&signals=loss")

    told = ["Step 600, at 6 s", "Value: 236", "Smoothed: 197", "Smoothed mean of 2 seeds: 98.5"]
    eventually(lambda: hover(card(page), 615, 197), ["ppo/seed-0", *told])
    eventually(lambda: hover(card(page), 1100, 0)[:3], ["ppo/seed-1", "Step 1,100, at 11 s", "Value: 0"])
    eventually(lambda: hover(card(page, 1), 100, 8)[2:3], ["Value: 8 (mean of 2 rows)"])

    page.get_by_label("Smoothing").fill("0")
    eventually(lambda: hover(card(page), 600, 230)[2:], ["Value: 236", "Mean of 2 seeds: 118"])
    eventually(lambda: hover(card(page, 2), int(steps[500]), 500)[:1], ["long"])
    for near in steps[::111].tolist():
        _, when, value, smoothed = hover(card(page, 2), near, 500)
        step = int(re.match(r"Step ([\d,]+), at", when)[1].replace(",", ""))
        assert step in steps
        assert value == f"Value: {step % 1013:,}.000125"
        assert smoothed.startswith("Smoothed: ")


@pytest.mark.slow
def test_a_chart_has_a_legend_on_the_page_and_in_its_file(cli, page):
    make_seeds("runs/ppo", returns=[[1, 2], [3, 4], []], env=[{"level": "CartPole-v1"}] * 3)
    make_run("runs/solo", [5, 6], env={"level": "CartPole-v1"})
    open_saved(cli, page)
    colors = legend(card(page))
    assert list(colors) == ["ppo (2 of 3 seeds)", "solo"]
    expect(card(page)).to_contain_text("Not logged by ppo/seed-2.")
    eventually(lambda: hover(card(page), 200, 6)[:1], ["solo"])  # it has been painted

    path, texts = save(card(page))
    assert path.name == "episode_return-CartPole-v1.png"
    assert {"episode_return · CartPole-v1", *colors} <= set(texts)
    plot_and_below = np.split((255 * imread(path)[..., :3]).round(), [330])
    for part, color in itertools.product(plot_and_below, colors.values()):
        assert (part == channels(color)).all(axis=-1).sum() > 40


@pytest.mark.slow
def test_a_short_seed_leaves_its_groups_curve_which_goes_on_dashed(cli, page):
    make_seeds("runs/ppo", returns=[[1] * 4, [3] * 4, [8] * 2])
    late = make_run("runs/apart/seed-0").path / "metrics.csv"  # it begins after the other has ended
    late.write_text(late.read_text() + "300,3,train,5,1\n400,4,train,6,1\n")
    make_run("runs/apart/seed-1", [2])
    open_saved(cli, page, "smoothing=0")
    assert lines(card(page))[-1] == [[100, 200], [4, 4]]
    assert lines(card(page), "dashed lines") == [[[300, 400], [5, 6]], [[200, 300, 400], [2, 2, 2]]]
    expect(card(page)).to_contain_text("Dashed: where only some seeds have data.")


@pytest.mark.slow
def test_no_line_joins_seeds_that_were_evaluated_once_at_different_times(cli, page):
    for seed, (seconds, score) in enumerate([(1, 200), (2, 20), (3, 190)]):
        log = make_run(f"runs/ppo/seed-{seed}").path / "metrics.csv"
        log.write_text(f"{log.read_text()}100,{seconds},test,{score},1\n")
    open_saved(cli, page, "by=time")
    assert lines(card(page)) == [[[1], [200]], [[2], [20]], [[3], [190]]]
    assert lines(card(page), "dashed lines") == []


@pytest.mark.slow
def test_each_environment_has_its_own_chart_and_no_card_is_blank(cli, page):
    make_run("runs/a", [1], env={"level": "CartPole-v1"})
    make_run("runs/b", [-900], signals={"loss": [1]}, env={"level": "Pendulum-v1"})
    make_run("runs/c", [2], env={"level": "CartPole-v1"})
    open_saved(cli, page)
    expect(page.locator(".heading small")).to_have_text(["CartPole-v1", "Pendulum-v1"])
    assert [list(legend(card(page, index))) for index in (0, 1)] == [["a", "c"], ["b"]]

    box(page, "loss").check()
    expect(page.locator("#charts h2")).to_have_text(["episode_return", "episode_return", "loss"])
    box(page, "b").uncheck()
    expect(card(page, 1)).to_have_text("lossNo chosen run has logged this.")
    box(page, "loss").click()
    box(page, "episode_return").uncheck()
    expect(page.locator("#notice")).to_have_text("No signal is chosen.")
    expect(page.locator("#charts section")).to_have_count(0)
    page.go_back()  # a chart that has been away is painted again
    eventually(lambda: hover(card(page), 100, 2)[:1], ["c"])


# Tables


@pytest.mark.slow
def test_two_groups_show_their_settings_statuses_scores_and_reasons(cli, page):
    agents = [{"type": "PPO", "discount": 0.99, "learning_rate": rate} for rate in (3e-4, 1e-3)]
    make_seeds("runs/a", evaluations=[[0, 10], [20], [40], [900]], agent=[agents[0]] * 4)
    make_seeds(
        "runs/b",
        evaluations=[[-182_674.2], [7]],
        status=["finished", "failed"],
        reason=["total_steps", "the loss is nan"],
        agent=[agents[1] | {"hidden": [8]}, agents[1] | {"hidden": [8, 8]}],
    )
    make_run("runs/other", agent={"type": "DQN"})
    open_saved(cli, page, "hide=other")
    assert cells(page, "settings") == [
        ["", "a", "b"],
        ["agent.learning_rate", "0.0003", "0.001"],
        ["agent.hidden", "–", "[8] or [8, 8]"],  # noqa: RUF001
    ]
    rows = [row[:4] for row in cells(page, "results")]
    assert rows[1:3] == [["a", "4 of 4 finished", "", "30"], ["seed-0", "finished", "200", "10"]]
    assert rows[6:] == [
        ["b", "1 of 2 finished", "", "-182,674"],
        ["seed-0", "finished", "100", "-182,674"],
        ["seed-1", "failed", "100", "7"],
    ]
    expect(page.locator("#results tr").last.locator(".problem")).to_have_text(["the loss is nan"])
    box(page, "b").uncheck()
    expect(page.locator("#settings")).to_contain_text("None, apart from the seed.")


@pytest.mark.slow
def test_a_starting_point_a_withheld_text_and_one_agents_keys_are_differences(cli, page):
    make_run("runs/a", env={"kwargs": {"city": "Oslo"}})
    tuned = make_run("runs/b", env={"kwargs": {"city": "Bergen"}})
    tuned.write_summary(dataclasses.replace(tuned.read_summary(), init_from="/home/me/first"))
    make_run("runs/c", env={"kwargs": {"city": "Oslo"}}, agent={"type": "DQN", "n_step": 3})
    open_saved(cli, page)
    withheld = '{"city": "<withheld>"}'
    assert cells(page, "settings")[1:] == [
        ["agent.type", "PPO", "PPO", "DQN"],
        ["env.kwargs", withheld, f"{withheld} (2)", withheld],
        ["init_from", "null", "<path to first>", "null"],
        ["agent.n_step", "–", "–", "3"],  # noqa: RUF001
    ]


@pytest.mark.slow
def test_a_cut_score_is_marked_and_counts_for_no_group(cli, page):
    make_run("runs/a/seed-0", evaluations=[-17_521])
    cut = make_run("runs/a/seed-1", evaluations=[-1240])
    summary = cut.read_summary()
    summary.last_evaluation = dataclasses.replace(summary.last_evaluation, cut_episodes=2)
    cut.write_summary(summary)
    open_saved(cli, page)
    assert [row[3] for row in cells(page, "results")[1:]] == ["-17,521", "-17,521", "-1,240 (cut)"]


@pytest.mark.slow
def test_each_kpi_has_a_column_of_results_or_in_a_narrow_window_a_line(cli, page):
    env = {"kpis": {"energy": "sum", "<b>": "sum"}}
    for seed, (energy, alarms, status) in enumerate(
        [(10, 3, "finished"), (20, None, "finished"), (99, 9, "failed")]
    ):
        folder = make_run(f"runs/a/seed-{seed}", evaluations=[1], status=status, env=env)
        set_kpis(folder, {"energy": energy, "<b>": alarms})
    make_run("runs/old", evaluations=[1])
    open_saved(cli, page)
    assert [row[4:6] for row in cells(page, "results")] == [
        *(["energy", "<b>"], ["15", "1.5"], ["10", "3"], ["20", "0"], ["99", "9"]),
        ["–", "–"],  # noqa: RUF001
    ]
    page.set_viewport_size({"width": 360, "height": 720})
    label = "cell => getComputedStyle(cell, '::before').content"
    assert "energy" in page.locator("#results td.kpi").first.evaluate(label)
    assert page.locator("#results .scrolling").evaluate("box => box.scrollWidth <= box.clientWidth")


@pytest.mark.slow
def test_the_findings_of_diagnose_are_shown_with_their_evidence_and_remedy(cli, page):
    noise = np.random.default_rng(0).normal(size=200)
    for name, returns in ("flat", noise), ("learned", noise + np.arange(200).clip(max=50)):
        folder = make_run(f"runs/{name}", returns.tolist())
        shutil.copy(TESTS / "stored_runs/format-2/ppo/preset.yaml", folder.preset)
    diagnosis = diagnose(Path("runs/flat"))
    (finding,) = diagnosis.findings
    open_saved(cli, page)
    flat, learned = page.locator("#results tbody tr").all()
    expect(learned).to_contain_text("No findings, but not all was checked")
    for summary in flat.locator("summary").all():
        summary.click()
    box(page, "learned").uncheck()  # what is unfolded stays so
    expect(page.locator("#results tbody tr")).to_have_count(1)
    expect(flat.locator(".finding summary")).to_have_text(finding.summary)
    expect(flat.locator("p:visible")).to_have_text([finding.evidence, finding.remedy, *diagnosis.unchecked])


# Choosing


@pytest.mark.slow
def test_the_address_keeps_the_view_and_its_colours_through_reload_and_back(cli, page):
    for name in "abc":
        make_run(f"runs/{name}", [1, 2], signals={"loss": [3, 4]})
    open_saved(cli, page)

    def seen():
        inputs = page.locator("input, select").evaluate_all("all => all.map((it) => [it.value, it.checked])")
        return inputs, page.locator("#charts h2").all_text_contents(), legend(card(page)), lines(card(page))

    first = seen()
    box(page, "a").uncheck()
    eventually(lambda: legend(card(page)), {name: first[2][name] for name in "bc"})
    second = seen()
    for share in "0.1", "0.2":  # these are one step back
        page.get_by_label("Smoothing").fill(share)
    page.get_by_label("Plot by").select_option("time")
    page.get_by_label("Group seeds").uncheck()
    box(page, "loss").check()
    page.get_by_label("Filter").fill("c")
    eventually(lambda: lines(card(page)), [[[1, 2], [1, 2]]])
    last = seen()

    page.reload()
    eventually(seen, last)
    for _ in range(5):
        page.go_back()
    eventually(seen, second)
    page.go_back()
    eventually(seen, first)


@pytest.mark.slow
def test_dozens_of_runs_have_a_filter_all_and_none_and_colours_of_their_own(cli, page):
    for number in range(36):
        make_run(f"runs/trial-{number}", [number], status="failed" if number in (3, 13) else "finished")
    open_saved(cli, page)
    colors = [channels(color) for color in legend(card(page)).values()]
    assert len(colors) == 36
    assert min(np.linalg.norm(a - b) for a, b in itertools.combinations(colors, 2)) > 35

    page.get_by_label("Filter").fill("TRIAL failed")
    expect(page.locator("#runs .name")).to_have_text(["trial-3", "trial-13"])
    expect(page.locator(".legend li")).to_have_text(["trial-3", "trial-13"])
    assert len(set(legend(card(page)).values())) == 2
    page.get_by_role("button", name="None").click()
    page.get_by_label("Filter").fill("")
    expect(page.locator("#count")).to_have_text("34 of 36 chosen")
    page.get_by_role("button", name="None").click()
    expect(page.locator("#notice")).to_have_text("No run is chosen.")
    box(page, "trial-35").check()
    expect(page.locator(".legend li")).to_have_text(["trial-35"])
    page.get_by_role("button", name="All").click()
    expect(page.locator(".legend li")).to_have_count(36)


@pytest.mark.slow
def test_a_narrow_window_begins_with_a_whole_chart(cli, page):
    for number in range(20):
        make_run(f"runs/{'long' * 20}{number}", [1, 2], agent={"type": "x" * 80 + str(number)})
    page.set_viewport_size({"width": 360, "height": 720})
    open_saved(cli, page)
    legend(card(page))
    expect(page.locator(".plot")).to_be_in_viewport(ratio=1)
    assert page.locator(".plot").bounding_box()["width"] > 300
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    page.get_by_text("Choose runs and signals").click()
    expect(page.get_by_label("Filter")).to_be_in_viewport()
    expect(page.locator(".plot")).to_be_in_viewport(ratio=0.5)


@pytest.mark.slow
def test_users_text_stays_text_everywhere(cli, page):
    names, text = sorted([*AWKWARD_NAMES, "__proto__", "a&b=#%20"]), "</script><!--$$x$$<img src=x>"
    for height, name in enumerate(names):
        settings = {"env": {"level": text}, "agent": {text: name}, "visualization": {"disclose": ["agent"]}}
        make_run(f"runs/{name}", signals={text: [height] * 2}, status="failed", reason=text, **settings)
    open_saved(cli, page, urlencode({"only": [*names, text], "smoothing": text, "by": text}, doseq=True))

    expect(page.locator("#notice")).to_have_text(f"The address names runs that are not here: {text}.")
    expect(page.locator(".heading :is(h2, small), #signals label")).to_have_text([text] * 3)
    expect(page.locator("#runs .name")).to_have_text(names)
    expect(page.locator("#results .problem")).to_have_text([text] * len(names))
    assert cells(page, "settings") == [["", f"agent.{text}"], *([name, name] for name in names)]
    assert list(legend(card(page))) == names
    for height, name in enumerate(names):
        eventually(lambda height=height: hover(card(page), 100, height)[:1], [name])
    assert {f"{text} · {text}", *names} <= set(save(card(page))[1])

    page.get_by_label("Filter").fill("&b=#%")
    page.reload()
    expect(page.locator(".legend li")).to_have_text(["a&b=#%20"])
    expect(page.locator("img")).to_have_count(0)


# The server


@pytest.mark.slow
def test_the_server_waits_for_its_folder_and_follows_new_runs_new_rows_and_logs_cut_back(server, page):
    assert server.address.startswith("http://127.0.0.1:")
    page.goto(server.address)
    expect(page.locator("#state")).to_have_text("Waiting for a run")
    assert not Path("experiments").exists()

    metrics = make_run("experiments/first", [1, 2], status="running").path / "metrics.csv"
    eventually(lambda: lines(card(page)), [[[100, 200], [1, 2]]])
    before, color = metrics.read_text(), legend(card(page))["first"]
    metrics.write_text(before + "300,3.0,train,3,100\n400,4.0,train,4")
    make_run("experiments/a later one", [7])
    eventually(lambda: lines(card(page)), [[[100], [7]], [[100, 200, 300], [1, 2, 3]]])
    page.reload()
    eventually(lambda: legend(card(page)).get("first"), color)
    metrics.write_text(before + "250,2.5,train,9,50\n")
    Path("experiments/a later one/metrics.csv").write_text("spoiled\n")
    eventually(lambda: lines(card(page)), [[[100, 200, 250], [1, 2, 9]]])
    expect(page.locator("#results")).to_contain_text("a later one/metrics.csv")

    connection = http.client.HTTPConnection(urlsplit(server.address).netloc)
    connection.request("GET", "/runs.json", headers={"Host": "elsewhere.test"})
    assert connection.getresponse().status == 404

    server.send_signal(signal.SIGINT)
    out, err = server.communicate(timeout=PATIENCE_SECONDS)
    assert (out, len(err.splitlines()), server.returncode) == ("", 1, 0)
    assert "no folder experiments yet" in err


@pytest.mark.slow
def test_statuses_are_told_apart_and_only_chosen_runs_are_read(server, page):
    statuses = ["running", "running", "interrupted", "failed", "finished", "finished"]
    make_seeds("experiments/ppo", returns=[[1]] * 6, status=statuses)
    Path("experiments/ppo/seed-5/summary.json").write_text("{")
    Path("experiments/ppo/seeds.json").write_text('{"format": 1, "seeds": [0, 1, 2, 3, 4, 5, 6]}')
    others = ["killed", "stopped", "failed", "finished", "unknown", "not started"]
    asked = set()
    page.on("request", lambda request: "/runs/" in request.url and asked.add(request.url))
    with make_run("experiments/ppo/seed-0", status="running").locked():
        page.goto(f"{server.address}#only=ppo/seed-0")
        expect(page.locator("#runs .status")).to_have_text(["running", *others])
    expect(page.locator("#runs .status")).to_have_text(["killed", *others])
    eventually(lambda: page.locator("#notice").text_content().startswith("Reading"), False)
    assert len(asked) == 1


@pytest.mark.slow
def test_the_page_says_when_the_server_hangs_comes_back_and_is_gone(server, page):
    def expect_state(state, status, header):
        expect(page.locator("#state")).to_have_text(re.compile(state))
        expect(page.locator("#results .status")).to_have_text(status)
        expect(page.locator("header")).to_have_css("background-color", header)

    live = "Following the runs", "running", "rgb(255, 255, 255)"
    stale = "The server does not answer. This is as of .*", "was running", "rgb(179, 38, 30)"
    with make_run("experiments/run", status="running").locked():
        held = []
        page.route("**/runs/*.json", lambda route: held.append(route), times=1)
        page.goto(server.address)
        expect(page.locator("#state")).to_contain_text("slow to read a run")
        held[0].continue_()
        expect_state(*live)
        for number, state in (signal.SIGSTOP, stale), (signal.SIGCONT, live), (signal.SIGKILL, stale):
            server.send_signal(number)
            expect_state(*state)
