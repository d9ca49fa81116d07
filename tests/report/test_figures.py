from itertools import combinations

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import wdd
from tests.report.synthetic import TEXT, arm, settings, write_run, write_sweep
from wdd import report
from wdd.report.figures.axes import log_places, ticks
from wdd.report.figures.surfaces import bilinear
from wdd.runs.folder import RunFolder


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    special = {("l2", 0.1, 1, 0): None, ("l2", 0.001, 1, 1): "pending"}
    special |= {("decoupled", 0.1, 1, seed): "pending" for seed in (0, 1)}
    grid = [
        (settings(decay, lr, wd, seed), special.get((decay, lr, wd, seed), base + lr / 10 + seed / 50))
        for decay, base in {"l2": 0.2, "decoupled": 0.21}.items()
        for lr in (0.001, 0.1)
        for wd in (1e-6, 1)
        for seed in (0, 1)
    ]
    return wdd.load_runs(write_sweep(tmp_path_factory.mktemp("sweep"), grid, epochs=4))


def legend(figure):
    return {text.get_text() for text in figure.legends[0].get_texts()}


def test_figure_4_shows_numbers_gaps_divergence_and_negligible_decay(runs):
    (figure,) = report.heatmaps(runs)
    adam, adamw, _ = figure.axes
    assert [text.get_text() for text in adam.texts] == ["21.0", "(20.0)", "22.0", "1/2"]
    assert [text.get_text() for text in adamw.texts] == ["22.0", "22.0", "23.0"]
    assert legend(figure) == {"diverged", "not run", "best", "decay negligible"}
    assert [len(axes.lines[1].get_xdata()) for axes in (adam, adamw)] == [0, 2]
    assert adam.collections[0].norm is adamw.collections[0].norm
    assert adam.collections[0].get_array().mask.tolist() == [[False, False], [False, True]]


def test_figure_3_stays_within_the_cells_on_log_axes(runs):
    (figure,) = report.heatmaps(runs, interpolate=True)
    pixels = figure.axes[0].images[0].get_array()
    assert (pixels.min(), pixels.max()) == pytest.approx((20.01, 22.0))
    assert figure.axes[0].get_yticks().tolist() == [-6, 0]
    assert figure._repr_png_().startswith(b"\x89PNG")


@given(st.integers(0, 999))
def test_interpolation_passes_through_the_cells_and_never_overshoots(draw):
    random = np.random.default_rng(draw)
    errors = np.where(random.random((4, 5)) < 0.2, np.nan, random.random((4, 5)))
    xs, ys = np.cumsum(random.random(5) + 0.1), np.cumsum(random.random(4) + 0.1)
    np.testing.assert_allclose(bilinear(errors, xs, ys, xs, ys), errors)
    between = bilinear(errors, xs, ys, np.linspace(-1, 7, 50), np.linspace(-1, 6, 50))
    assert np.nanmin(errors) - 1e-12 <= np.nanmin(between) <= np.nanmax(between) <= np.nanmax(errors) + 1e-12


def test_line_plots_show_the_logged_values(runs):
    _, by_decay, by_epoch = report.line_plots(runs)
    assert by_decay.axes[0].lines[0].get_ydata().tolist() == pytest.approx([21.01, 20.01])
    assert [axes.get_title() for axes in by_epoch.axes] == ["λ = 1e-6", "λ = 1"]
    panel = by_epoch.axes[0]
    assert panel.lines[0].get_xydata()[-1].tolist() == pytest.approx([4, 21.01])
    band = panel.collections[0].get_paths()[0].vertices
    assert np.unique(band[band[:, 0] == 4, 1]).tolist() == pytest.approx([20.01, 22.01])


def test_figure_1a_explodes_and_figure_2_ends_where_a_seed_diverges(tmp_path):
    write_sweep(tmp_path, [(settings("fixed", seed=s), e) for s, e in enumerate([0.2, None])], epochs=100)
    effective, by_epoch = report.line_plots(wdd.load_runs(tmp_path))
    factors = effective.axes[0].lines[0].get_ydata()
    assert factors[-1] / factors[0] == pytest.approx(4053, abs=1)
    assert by_epoch.axes[0].lines[0].get_xdata()[-1] == 50
    assert "a seed diverged" in legend(by_epoch)


def test_runs_that_logged_nothing_get_no_curves(tmp_path):
    write_run(tmp_path / "run", settings(), None)
    RunFolder(tmp_path / "run").write_metrics([])
    assert report.line_plots(wdd.load_runs(tmp_path)) == []


def test_no_decay_has_a_place_on_a_log_axis():
    values = [0, 1e-4, 1e-2, 1]
    assert ticks(values, log_places(values), 9) == ([-6, -4, -2, 0], ["0", "1e-4", "1e-2", "1"])


def test_a_sweep_that_has_only_just_begun(tmp_path):
    grid = [
        settings(d, lr, wd) for d in ("l2", "decoupled", "fixed") for lr in (0.001, 0.01) for wd in (0.1, 1)
    ]
    runs = wdd.load_runs(write_sweep(tmp_path, [(grid[0], 0.2), *((flags, "pending") for flags in grid[1:])]))
    (figure,) = report.heatmaps(runs)
    assert [len(axes.texts) for axes in figure.axes[:3]] == [1, 0, 0]
    assert len(report.line_plots(runs)) == 3
    assert set(report.verdicts(runs)["verdict"]) == {"no verdict"}


def test_only_the_best_of_many_methods_are_drawn(tmp_path):
    for index in range(14):
        write_run(tmp_path / str(index), settings(optimizer__eps=index), 0.5 - index / 100, name=str(index))
    assert legend(report.line_plots(wdd.load_runs(tmp_path))[-1]) == {str(i) for i in (0, *range(3, 14))}


@pytest.fixture(scope="module")
def rules(tmp_path_factory):
    """As the demo: the rules tie at weak decay, and one fails at strong decay."""
    errors = {("decoupled", 0.1): 0.02, ("fixed", 0.1): 0.02, ("decoupled", 30): 0.04, ("fixed", 30): 0.9}
    grid = [
        (settings(decay, 1e-5, wd, seed), error + seed * (1 + (decay == "fixed")) / 5000)
        for (decay, wd), error in errors.items()
        for seed in range(3)
    ]
    own = arm("a rule with a name that is too long for one line of a column", [0.03] * 3, decay="my.Rule")
    return wdd.load_runs(write_sweep(tmp_path_factory.mktemp("rules"), grid + own))


def test_figure_1a_is_drawn_where_the_methods_differ_and_names_those_it_lacks(rules):
    *drawn, missing = (text.get_text() for text in report.line_plots(rules)[0].legends[0].get_texts())
    assert drawn == ["AdamW, λ = 30", "Fixed decay, λ = 30"]
    assert " ".join(missing.split()).endswith("column: not drawn, as it logged no decay")


def test_small_gaps_stay_visible_beside_a_failed_run_and_markers_stay_apart(rules):
    figure = report.line_plots(rules)[1]
    figure.draw_without_rendering()
    (axes,) = figure.axes
    lines = [line for line in axes.lines if line.get_linestyle() != "None"]
    adamw, fixed, mine = (axes.transData.transform(line.get_xydata()) for line in lines)
    assert adamw[1, 1] - adamw[0, 1] > 0.1 * axes.bbox.height  # 2 points of 88
    marker_pixels = lines[0].get_markersize() * figure.dpi / 72
    assert min(abs(a[0, 0] - b[0, 0]) for a, b in combinations((adamw, fixed, mine), 2)) > marker_pixels


def test_the_answers_figure_shows_the_intervals_of_the_tables(rules):
    (figure,) = report.comparison_plots(rules, baseline="adamw", labels={"adamw_fwd": "Eq. 1"})
    gaps = next(axes for axes in figure.axes if axes.get_title() == "Eq. 1 against AdamW")
    (row,) = report.compare(rules, "adamw_fwd", "adamw").itertuples()
    assert gaps.lines[-2].get_xdata() == pytest.approx([100 * row.low, 100 * row.high])
    verdicts = [label.get_text() for label in gaps.child_axes[0].get_yticklabels()]
    assert verdicts == ["no different", "worse", "no different"]


def test_a_built_in_rule_has_one_colour_in_every_study(rules, runs):
    def colours(study):
        key = report.line_plots(study)[-1].legends[0]
        pairs = zip(key.get_texts(), key.legend_handles, strict=True)
        return {text.get_text().partition(",")[0]: line.get_color() for text, line in pairs}

    assert colours(rules)["AdamW"] == colours(runs)["AdamW"]  # the first arm of one, and the second
    assert len(set(colours(rules).values())) == 3


def test_figure_1a_shows_a_method_with_another_lr_at_the_same_decay(tmp_path):
    errors = {("decoupled", 1e-3): 0.3, ("fixed", 1e-3): 0.8, ("corrected", 1e-4): 0.3}
    grid = [
        (settings(decay, lr, wd, seed), (strong if wd == 3 else 0.2) + seed / 1000)
        for (decay, lr), strong in errors.items()
        for wd in (0.1, 3)
        for seed in range(3)
    ]
    figure = report.line_plots(wdd.load_runs(write_sweep(tmp_path, grid)))[0]
    assert {label.partition(", ")[2] for label in legend(figure)} == {"λ = 3"}


def test_at_one_columns_width_each_figure_holds_its_one_legend_and_its_titles(rules, runs):
    figures = [
        *report.comparison_plots(rules, width=3.25),
        *report.line_plots(rules, width=3.25),
        *report.heatmaps(runs, width=3.25),
    ]
    for figure in figures:
        figure.draw_without_rendering()
        (key,) = figure.legends
        panels = [axes for axes in figure.axes if axes.get_label() != "<colorbar>"]
        assert figure.get_figwidth() == 3.25
        assert all(axes.get_title() and not axes.get_legend() for axes in panels)
        for artist in (key, *(axes.title for axes in panels)):
            assert all(figure.bbox.contains(*corner) for corner in artist.get_window_extent().corners())


def test_runs_counted_in_steps_are_drawn_by_step_in_their_own_units(tmp_path):
    write_sweep(tmp_path, arm("gpt", [1.9, 2.0]), epochs=2, **TEXT)
    (axes,) = report.line_plots(wdd.load_runs(tmp_path))[-1].axes
    assert (axes.get_xlabel(), axes.get_ylabel()) == ("step", "test loss")
    assert axes.lines[0].get_xydata()[-1].tolist() == pytest.approx([9800, 1.95])
