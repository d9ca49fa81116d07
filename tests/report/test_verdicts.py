"""Which runs are compared, and what is said of them, from folders on disk."""

import shlex
import sys
from itertools import product

import pytest

import wdd
from tests.report.synthetic import settings, write_run, write_sweep
from wdd import report
from wdd.cli import main
from wdd.errors import InputError

LUCK = (0.0, 0.021, -0.013)
JITTER = (0.0004, -0.0003, 0.0)


def seeds(decay, error, jitter=0, **others):
    """Three seeds of one cell. Their luck is large and shared, so only a paired test sees past it."""
    errors = [error + luck + jitter * own for luck, own in zip(LUCK, JITTER, strict=True)]
    return [(settings(decay, seed=seed, **others), error) for seed, error in enumerate(errors)]


def verdicts(path, **options):
    return report.verdicts(wdd.load_runs(path), **options)


def test_claim_1_at_each_strength_with_the_share_kept(tmp_path):
    runs = [
        run
        for weight_decay, gap in {1e-4: 0, 0.1: 0, 1.0: 0.05}.items()
        for run in seeds("decoupled", 0.2, weight_decay=weight_decay)
        + seeds("fixed", 0.2 + gap, 1, weight_decay=weight_decay)
    ]
    table = verdicts(write_sweep(tmp_path, runs)).set_index("scope")
    overall = table.iloc[0]
    assert (overall["verdict"], overall["comparisons"]) == ("different", 3)
    assert overall["joint_low"] < overall["difference_low"] < 0.05 < overall["difference_high"]
    parts = table.loc[["at λ = 1e-4", "at λ = 0.1", "at λ = 1"]]
    assert parts["verdict"].tolist() == ["equivalent", "equivalent", "different"]
    assert parts["notes"].tolist() == ["decay is negligible", "", ""]
    assert parts["first_kept"].iloc[1] == pytest.approx((1 - 1e-4) ** 9800)
    assert table.loc["each at its best", "verdict"] == "equivalent"
    assert verdicts(tmp_path, margin=0.09)["verdict"][0] == "equivalent"


def test_rules_not_names_decide_what_bears_on_a_claim(tmp_path):
    power = {"optimizer__decay__lr_power": 0, "optimizer__decay__schedule_power": 0}
    runs = seeds("wdd.PowerRule", 0.2, weight_decay=1e-4, **power) + seeds("corrected", 0.2)
    for decay, optimizer in [("l2", "torch.optim.Adam"), ("decoupled", "torch.optim.AdamW")]:
        for flags, error in seeds(decay, 0.2, 1, optimizer=optimizer):
            runs.append(({flag: v for flag, v in flags.items() if flag != "optimizer.decay"}, error))
    runs += seeds("l2", 0.2, optimizer="wdd.SGD")
    table = verdicts(write_sweep(tmp_path, runs, name="x"))
    assert table["claim"].tolist() == [1, 2]
    assert "wdd.PowerRule" in table["first"][0]
    assert table["first"][1] == "x (optimizer = torch.optim.Adam)"
    assert set(table["second"]) == {"x (optimizer = torch.optim.AdamW)"}


@pytest.mark.parametrize(
    ("flags", "fields"),
    [
        ({}, {"data_fingerprint": "beef"}),
        ({}, {"precision": "bf16-mixed"}),
        ({"trainer__max_epochs": 5}, {}),
        ({"data__batch_size": 64}, {}),
        ({"data__train_size": 1000}, {}),
        ({"ranks": 3}, {}),
        ({}, {"task": "my.Task"}),
        ({"trainer__callbacks": [{"class_path": "my.Pruning"}]}, {}),
    ],
)
def test_runs_that_differ_are_neither_pooled_nor_compared(tmp_path, flags, fields):
    for seed in (0, 1):
        write_run(tmp_path / f"a{seed}", settings(seed=seed), 0.2)
        write_run(tmp_path / f"b{seed}", settings(seed=seed + 2, **flags), 0.4, **fields)
        write_run(tmp_path / f"c{seed}", settings("fixed", seed=seed, **flags), 0.4, **fields)
    runs = wdd.load_runs(tmp_path)
    cells = report.cells(runs)
    assert (cells["seeds"].tolist(), cells["experiment"].nunique()) == ([2, 2, 2], 2)
    assert report.verdicts(runs)[["verdict", "seeds"]].to_numpy().tolist() == [["no verdict", 0]]
    assert report.compare(runs)[["verdict", "seeds"]].to_numpy().tolist() == [["no verdict", 0]]


def test_no_claim_without_annealing_or_between_unlike_optimizers(tmp_path):
    constant = {"schedule__shape": "constant"}
    write_sweep(tmp_path / "a", seeds("fixed", 0.2, **constant) + seeds("decoupled", 0.2, **constant))
    write_sweep(tmp_path / "b", seeds("fixed", 0.2, optimizer__betas=[0.5, 0.9]) + seeds("decoupled", 0.2))
    write_sweep(tmp_path / "c", seeds("fixed", 0.2) + seeds("decoupled", 0.2), epochs=1)
    others = [
        {"optimizer__cautious_decay": True},
        {"decay_schedule__final": 0.4},
        {"model__network": "my.net"},
    ]
    for at, flags in enumerate(others):
        write_sweep(tmp_path / f"d{at}", seeds("fixed", 0.2, **flags) + seeds("decoupled", 0.2))
    assert verdicts(tmp_path).empty
    assert len(report.compare(wdd.load_runs(tmp_path))) == 6


@pytest.mark.parametrize(("error", "verdict"), [(0.025, "inconclusive"), (None, "no verdict")])
def test_runs_that_all_tie_or_all_diverge_prove_nothing(tmp_path, error, verdict):
    runs = [
        (settings(decay, lr, weight_decay, seed), error)
        for decay, lr, weight_decay, seed in product(
            ("l2", "decoupled", "fixed"), (1e-3, 1e-2), (0.1, 1.0), (0, 1)
        )
    ]
    table = verdicts(write_sweep(tmp_path, runs))
    assert (set(table["claim"]), set(table["verdict"])) == ({1, 2, 3}, {verdict})


def test_a_tie_of_best_settings_without_decay_says_so(tmp_path):
    runs = [
        run
        for decay in ("fixed", "decoupled")
        for run in seeds(decay, 0.2, weight_decay=0) + seeds(decay, 0.3, weight_decay=1.0)
    ]
    notes = verdicts(write_sweep(tmp_path, runs)).set_index("scope")["notes"]
    assert notes["each at its best"].endswith("decay is negligible at the best setting of both")


def test_a_repeated_run_is_not_a_second_seed(tmp_path):
    for version in range(3):
        write_run(tmp_path / f"a{version}", settings("l2"), 0.3 + version / 1000, name=f"try{version}")
        write_run(tmp_path / f"b{version}", settings(weight_decay=0.1 * 3 / 3), 0.2)
    (row,) = verdicts(tmp_path).to_dict("records")
    assert (row["verdict"], row["seeds"], row["difference"]) == ("no verdict", 1, pytest.approx(0.1))
    assert "4 runs (a1, …). Repeats differ in test error by up to 0.2 points" in report.conclusions(
        wdd.load_runs(tmp_path)
    )


@pytest.mark.parametrize(
    ("lost_fixed", "lost_decoupled", "verdict"),
    [(1, 0, "inconclusive"), (3, 0, "different"), (1, 1, "inconclusive"), (3, 3, "no verdict")],
)
def test_divergence_never_helps(tmp_path, lost_fixed, lost_decoupled, verdict):
    runs = [
        (flags, None if seed < lost else error)
        for decay, lost in {"fixed": lost_fixed, "decoupled": lost_decoupled}.items()
        for seed, (flags, error) in enumerate(seeds(decay, 0.2, decay == "fixed"))
    ]
    (row,) = verdicts(write_sweep(tmp_path, runs)).to_dict("records")
    assert row["verdict"] == verdict
    assert "diverged" in row["notes"]


def test_seeds_that_tie_by_chance_prove_nothing(tmp_path):
    runs = [(settings(d, seed=s), (5 + s) / 100) for d in ("fixed", "decoupled") for s in (0, 1)]
    assert verdicts(write_sweep(tmp_path, runs))["verdict"].tolist() == ["inconclusive"]


def test_a_partial_sweep_is_provisional_and_not_yet_equivalent(tmp_path):
    strong = [
        (settings(d, weight_decay=9, seed=s), "pending") for d in ("fixed", "decoupled") for s in (0, 1)
    ]
    write_sweep(tmp_path, seeds("fixed", 0.2, 1) + seeds("decoupled", 0.2) + strong)
    table = verdicts(tmp_path)
    assert table["verdict"][:3].tolist() == ["inconclusive", "equivalent", "no verdict"]
    assert table["provisional"].all()
    assert report.cells(wdd.load_runs(tmp_path))["pending"].tolist() == [0, 2, 0, 2]


def test_the_best_setting_counts_divergence_and_gives_a_command(tmp_path):
    fragile = [
        (flags, error if seed else None) for seed, (flags, error) in enumerate(seeds("l2", 0.1, lr=0.1))
    ]
    sweep = write_sweep(tmp_path / "my runs; ls", fragile + seeds("l2", 0.2, lr=1 / 320))
    (best,) = report.best_settings(wdd.load_runs(sweep)).to_dict("records")
    config = str(sweep / "run0003/config.yaml")
    assert shlex.split(best["command"]) == ["wdd", "fit", "--config", config, "--optimizer.lr", "0.003125"]


def test_validation_error_chooses_and_test_error_scores(tmp_path, capsys):
    for seed in range(3):
        write_run(tmp_path / f"a{seed}", settings(lr=0.1, seed=seed), 0.1, final_val_error=0.4)
        write_run(tmp_path / f"b{seed}", settings(lr=0.2, seed=seed), 0.2, final_val_error=0.3)
    (best,) = report.best_settings(wdd.load_runs(tmp_path)).to_dict("records")
    assert [best["optimizer.lr"], best["error"], best["held_out"]] == pytest.approx([0.2, 0.2, 0.2])
    assert main(["report", str(tmp_path), "--figures", "0"]) == 0
    assert f"the best mean validation error (AdamW):\n  {best['command']}\n" in capsys.readouterr().out


def test_the_lowest_error_is_an_option(tmp_path):
    write_run(tmp_path / "run", settings(), 0.3, lowest_test_metric=0.25)
    runs = wdd.load_runs(tmp_path)
    assert [report.cells(runs)["error"][0], report.cells(runs, metric="lowest")["error"][0]] == [0.3, 0.25]
    with pytest.raises(InputError, match="final, lowest"):
        report.cells(runs, metric="best")


def test_any_number_in_a_sweeps_grid_is_an_axis(tmp_path):
    runs = [
        (settings(lr=2.0**-column, data__batch_size=2**row), 0.2 + 0.02 * (row + column - 6) ** 2)
        for row in range(3, 8)
        for column in range(3)
    ]
    (row,) = report.separability(wdd.load_runs(write_sweep(tmp_path, runs))).to_dict("records")
    assert (row["x"], row["y"], row["slope"]) == ("optimizer.lr", "data.batch_size", pytest.approx(1))


def test_a_class_that_a_run_names_is_never_imported(tmp_path, monkeypatch):
    (tmp_path / "strangers_code.py").write_text("class Rule: ...")
    monkeypatch.syspath_prepend(tmp_path)
    runs = seeds("strangers_code.Rule", 0.2) + seeds(
        "strangers_code:Rule", 0.2, optimizer="strangers_code.Adam"
    )
    assert len(report.cells(wdd.load_runs(write_sweep(tmp_path / "runs", runs)))) == 2
    assert "strangers_code" not in sys.modules
