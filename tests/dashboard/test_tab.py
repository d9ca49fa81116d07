"""wdd's tab in TensorBoard: it is found, shows the right curves, and cuts none of them off."""

import html
import math
import re
import subprocess
import sys
import time
import urllib.request

import numpy as np
import pytest
from tensorboard.backend.event_processing.data_provider import MultiplexerDataProvider
from tensorboard.backend.event_processing.plugin_event_multiplexer import EventMultiplexer
from tensorboard.plugins.base_plugin import TBContext
from torch.utils.tensorboard import SummaryWriter
from werkzeug.test import Client

from tests.running import REPOSITORY
from wdd.dashboard.charts import CHARTS
from wdd.dashboard.drawing import Curve, figure_of, svg_of
from wdd.dashboard.plugin import DashboardPlugin


def write(folder, steps=3, at=0.0, **curves):
    with SummaryWriter(folder) as writer:
        for tag, value in (curves or {"decay/effective": 1.0}).items():
            for step in (0, steps):
                writer.add_scalar(tag, value, step, walltime=1e9 + at)


def plugin_for(folder):
    runs = EventMultiplexer().AddRunsFromDirectory(str(folder)).Reload()
    return DashboardPlugin(TBContext(data_provider=MultiplexerDataProvider(runs, str(folder))))


def page(folder, words=""):
    return Client(plugin_for(folder).get_plugin_apps()["/charts"]).get(query_string={"words": words}).text


def names(page):
    """The runs of each section."""
    sections = page.split("<section>")[1:]
    return [[html.unescape(name) for name in re.findall(r"<i></i>(.*?)</b>", part)] for part in sections]


def curve(values, **options):
    return Curve(tuple(range(len(values))), tuple(values), "red", "solid", **options)


def test_an_installed_wdd_gives_tensorboard_the_tab():
    command = [sys.executable, "-m", "tensorboard.main", "--host=127.0.0.1", "--port=0"]
    logs = REPOSITORY / "lightning_logs" / "reference"
    with subprocess.Popen([*command, f"--logdir={logs}"], stderr=subprocess.PIPE, text=True) as server:
        try:
            address = next(found[0] for line in server.stderr if (found := re.search(r"http://127\S+", line)))
            local = urllib.request.build_opener(urllib.request.ProxyHandler({}))

            def get(route):
                with local.open(f"{address}data/plugin/wdd/{route}") as response:
                    return response.read().decode()

            assert "export function render" in get("tab.js")
            deadline = time.monotonic() + 60
            while names(shown := get("charts")) != [["adamw", "adamw_fwd"]] and time.monotonic() < deadline:
                time.sleep(0.2)
        finally:
            server.terminate()
    assert names(shown) == [["adamw", "adamw_fwd"]]
    assert shown.count("<img") == len(CHARTS)


@pytest.mark.parametrize("seed", range(10))
def test_the_axis_holds_every_point_of_any_curves(seed):
    random = np.random.default_rng(seed)
    rising = 0.5 / np.cos(np.linspace(0, math.pi / 2, 100, endpoint=False)) ** 2
    others = [random.normal(random.choice([0, 9]), 1, 50) * 10.0 ** random.integers(-9, 9) for _ in range(2)]
    (axes,) = figure_of(tuple(map(curve, [rising, *others])), logarithmic=True).axes
    low, high = axes.get_ylim()
    everything = np.concatenate([rising, *others])
    assert low < everything.min() and everything.max() < high
    assert axes.get_yscale() == ("log" if everything.min() > 0 else "linear")


def test_rounding_noise_sets_no_axis():
    (axes,) = figure_of((curve([0.5, 0.5 + 3e-8]),), logarithmic=True).axes
    assert axes.get_ylim() == pytest.approx((0, 1))
    (axes,) = figure_of((curve([0, 1e-15], sets_axis=False), curve([1, 1000])), logarithmic=True).axes
    assert 0.5 < axes.get_ylim()[0] < 1 and len(axes.lines) == 2


@pytest.mark.parametrize(
    "values", [[0.0], [math.nan] * 2, [1, 3e38, math.inf, math.nan], [0, 1e-3, 1], [-1, -1]]
)
def test_a_diverged_or_barely_started_run_is_drawn(values):
    assert b"#ff0000" in svg_of((curve(values),), logarithmic=True)


@pytest.mark.parametrize(
    ("logged", "training", "held_out"),
    [
        ("train/loss train/error test/loss test/error layers/loss.weight/angle", "train/loss", "test/error"),
        ("train/loss test/loss grad_norm/loss/optimizer0", "train/loss", "test/loss"),
        ("loss valLoss dev_loss/a", "loss", "dev_loss/a valLoss"),
        (
            "train/loss train/train_loss train/grad_norm/loss eval/loss eval/accuracy",
            "train/loss",
            "eval/accuracy",
        ),
        ("Loss/train Loss/val loss_scale", "Loss/train", "Loss/val"),
        ("value_loss val_acc train_acc", "value_loss", "val_acc"),
    ],
)
def test_losses_and_scores_are_found_under_their_usual_names(logged, training, held_out):
    shown = {chart.title: chart.tags(logged.split()) for chart in CHARTS}
    assert (shown["Training loss"], shown["Held-out score"]) == ([training], held_out.split())


def test_the_tab_appears_only_for_monitored_runs(tmp_path):
    write(tmp_path / "other", loss=1.0, lr=0.1)
    assert not plugin_for(tmp_path).is_active()
    write(tmp_path / "mine", **{"conv_layers/decay/effective": 2026.25, "loss": 0.125})
    assert plugin_for(tmp_path).is_active()
    shown = page(tmp_path)
    assert names(shown) == [["mine"]]
    assert re.findall(r'">([\d,.]+)</b>', shown) == ["2,026", "0.125"]


def test_short_runs_stand_apart_and_the_latest_come_first(tmp_path):
    write(tmp_path / "long", steps=9800, at=5)
    write(tmp_path / "half done", steps=4000, at=6)
    for seed in range(9):
        write(tmp_path / f"short,seed={seed}", steps=240, at=seed)
    shown = page(tmp_path)
    assert names(shown) == [[f"short,seed={seed}" for seed in range(2, 9)], ["half done", "long"]]
    assert "the latest 7 of 9 runs" in shown
    assert names(page(tmp_path, "seed=0 short")) == [["short,seed=0"]]


def test_users_names_stay_text(tmp_path):
    name = '<img src=x> $a_$ "é"'
    write(tmp_path / name, **{"decay/effective": 1.0, "<script>$loss^$": 1.0})
    shown = page(tmp_path)
    assert names(shown) == [[name]]
    assert "&lt;script&gt;$loss^$" in shown and shown.count("<img") == 2


def test_a_resumed_run_replaces_the_steps_that_it_repeats(tmp_path, monkeypatch):
    drawn = []
    monkeypatch.setattr("wdd.dashboard.page.svg_of", lambda curves, _: drawn.extend(curves) or b"")
    with SummaryWriter(tmp_path) as writer:
        for step, value in [(0, 1), (10, 2), (20, 3), (30, 4), (10, 5), (20, math.nan)]:
            writer.add_scalar("decay/effective", value, step)
    page(tmp_path)
    assert [(curve.steps, curve.values) for curve in drawn] == [((0, 10, 20), (1, 5, math.nan))]


def test_without_matplotlib_the_tab_says_what_it_needs(tmp_path, monkeypatch):
    for module in ("wdd.dashboard.page", "wdd.dashboard.drawing"):
        monkeypatch.delitem(sys.modules, module, raising=False)
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    assert page(tmp_path).startswith("This tab needs matplotlib")
