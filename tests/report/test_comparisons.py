"""Any method against a baseline, on any metric, from folders on disk."""

import numpy as np
import pytest
from scipy import stats

import wdd
from tests.report.synthetic import TEXT, arm, settings, write_run, write_sweep
from wdd import report
from wdd.errors import InputError

BASE = np.array([0.2, 0.221, 0.187, 0.21])
WORSE = BASE + np.array([0.05, 0.0504, 0.0497, 0.05])


def study(path, *arms, **fields):
    return wdd.load_runs(write_sweep(path, [run for runs in arms for run in runs], **fields))


def rows(table, *columns):
    return [tuple(row) for row in table[list(columns)].to_numpy().tolist()]


@pytest.mark.parametrize(
    ("flags", "differs"),
    [
        ({"schedule__shape": "constant"}, "schedule.shape is constant, not cosine"),
        ({"decay": "my.Rule"}, "decay is my.Rule, not decoupled"),
        ({"optimizer": "my.Lion", "optimizer__own": 1}, "optimizer is my.Lion, not wdd.Adam"),
        ({"trainer__callbacks": [{"class_path": "my.Pruning"}]}, "trainer.callbacks is Pruning(), not none"),
        ({"groups__head__lr_scale": 0.5}, "groups.head.lr_scale is 0.5, not none"),
        ({"model__network": "my.net"}, "model.network is my.net, not none"),
        (
            {"groups": ["head"], "groups__head__match": "fc.*"},
            "groups.head.match is fc.*, not none",
        ),
        (
            {"optimizer": "wdd.Decayed", "optimizer__optimizer": "my.Lion"},
            "optimizer is wdd.Decayed(my.Lion), not wdd.Adam",
        ),
        ({"decay_schedule__until": 0.9}, "decay_schedule.until is 0.9, not none"),
        ({"ranks": 3}, "ranks is 3, not 1"),
        ({"weight_decay": 3}, "λ is 3, not 0.1"),
    ],
)
def test_an_arm_is_a_method_whatever_differs_and_gets_scipys_interval(tmp_path, flags, differs):
    runs = study(tmp_path, arm("theirs", BASE), arm("mine", WORSE, {"code": {"my.py": "1"}}, **flags))
    (row,) = report.compare(runs).itertuples()
    assert (row.method, row.baseline, row.verdict, row.differs) == ("mine", "theirs", "different", differs)
    assert (row.low, row.high) == pytest.approx(tuple(stats.ttest_rel(WORSE, BASE).confidence_interval()))
    assert report.conclusions(runs) == "mine is worse than theirs (by 5 points of test error)."


def test_the_baseline_is_the_first_arm_unless_one_is_named(tmp_path):
    runs = study(tmp_path, arm("z", BASE), arm("a", WORSE, lr=0.1), arm("m", WORSE, lr=0.2))
    assert rows(report.compare(runs), "method", "baseline") == [("a", "z"), ("m", "z")]
    assert rows(report.compare(runs, baseline="m"), "method", "baseline") == [("z", "m"), ("a", "m")]
    assert report.compare(runs, "z", "a")["difference"].tolist() == pytest.approx([np.mean(BASE - WORSE)])
    assert report.conclusions(runs, baseline="a").startswith("z is better than a")


def test_plain_fits_are_compared_by_name(tmp_path):
    fits = arm("flat", WORSE, schedule__shape="constant") + arm("strong", WORSE, weight_decay=9)
    for at, (flags, error, fields) in enumerate(fits + arm("usual", BASE)):
        write_run(tmp_path / f"version_{at}", flags, error, **fields)
    for name in ("flat", "strong"):
        assert rows(report.compare(wdd.load_runs(tmp_path), name, "usual"), "verdict") == [("different",)]


def test_a_grid_over_one_arm_makes_methods_and_over_every_arm_makes_experiments(tmp_path):
    def gridded(name, scores, **flags):
        return arm(name, scores, **flags) + arm(name, scores + 0.1, schedule__shape="constant", **flags)

    assert rows(report.compare(study(tmp_path / "one", gridded("a", BASE))), "method", "baseline") == [
        ("a (schedule.shape = constant)", "a (schedule.shape = cosine)")
    ]
    some = study(tmp_path / "some", arm("a", BASE), gridded("b", WORSE, lr=0.1))
    assert report.compare(some)["difference"].tolist() == pytest.approx([0.05, 0.15], abs=1e-3)
    every = study(tmp_path / "every", gridded("a", BASE), gridded("b", WORSE, lr=0.1))
    assert rows(report.compare(every), "experiment", "method") == [
        ("every (schedule.shape = cosine)", "b"),
        ("every (schedule.shape = constant)", "b"),
    ]


def test_an_edited_arm_is_still_compared_and_an_earlier_launch_comes_last(tmp_path):
    study(tmp_path, arm("a", BASE, trainer__max_epochs=1), arm("b", BASE, lr=0.1, trainer__max_epochs=1))
    runs = study(tmp_path, arm("a", BASE[:3]), arm("b", WORSE[:3], lr=0.1))
    assert rows(report.compare(runs), "seeds", "verdict") == [(3, "different"), (4, "equivalent")]


def test_arms_on_different_data_are_not_compared(tmp_path):
    other = {"data_fingerprint": "beef", "data_source": "mnist"}
    runs = study(tmp_path, arm("a", BASE), arm("b", [*WORSE[:3], "pending"], other, lr=0.1))
    assert report.compare(runs).empty
    assert rows(report.cells(runs), "method", "seeds", "pending") == [("a", 4, 0), ("b", 3, 1)]
    with pytest.raises(InputError, match=r"b cannot be compared with a.*data = mnist"):
        report.compare(runs, "b", "a")


def test_runs_from_before_an_edit_are_neither_pooled_nor_paired_with_later_ones(tmp_path):
    study(tmp_path, arm("adamw", BASE), code={"net.py": "wide"})
    later = [(flags, 0.9) for flags, *_ in arm("", BASE, decay="fixed")] + [(settings(seed=9), 0.9)]
    runs = study(tmp_path, later, code={"net.py": "narrow"})
    assert rows(report.compare(runs), "verdict", "seeds") == [("no verdict", 0)]
    cells = report.cells(runs)
    assert rows(cells, "method", "seeds") == [("adamw_fwd", 4), ("adamw", 1), ("adamw", 4)]
    assert cells["experiment"].iloc[-1].endswith("(net.py = wide)")


def test_a_fixed_and_a_faulty_rule_are_told_apart_and_each_meets_the_baseline(tmp_path):
    versions = [
        arm("mine", s, {"code": {"my.py": v}}, decay="my.Rule") for v, s in (("bug", WORSE), ("ok", BASE))
    ]
    for at, (flags, error, fields) in enumerate([*arm("adamw", BASE), *versions[0], *versions[1]]):
        write_run(tmp_path / f"{at:02}", flags, error, **fields)
    runs = wdd.load_runs(tmp_path)
    assert rows(report.compare(runs, "mine", "adamw"), "experiment", "verdict", "seeds") == [
        ("plain fits (my.py = bug)", "different", 4),
        ("plain fits (my.py = ok)", "equivalent", 4),
    ]
    assert "repeat" not in report.conclusions(runs)


def test_an_edit_declared_harmless_is_compared_across_and_mentioned(tmp_path):
    declared = {"harmless_edits": [{"file": "net.py", "from": "1", "to": "2"}]}
    runs = study(tmp_path, arm("a", BASE, declared), arm("b", WORSE, lr=0.1), code={"net.py": "2"})
    assert len(report.compare(runs)) == 1
    assert "edit to net.py that was declared harmless" in report.conclusions(runs)


def test_format_1_runs_join_new_ones_unless_their_mathematics_or_code_may_differ(tmp_path):
    old, new = {"code": None}, {"code": {"net.py": "1"}}
    runs = study(tmp_path / "same", arm("a", BASE, old), arm("b", WORSE, new, lr=0.1))
    assert len(report.compare(runs)) == 1
    assert "check that net.py did not change after it trained 4 runs" in report.conclusions(runs)
    changed = arm("b", WORSE, old, lr=0.1, format_1_mathematics=True)
    runs = study(tmp_path / "changed", arm("a", BASE, old), changed, arm("c", BASE, lr=0.2))
    assert rows(report.compare(runs), "experiment", "method") == [
        ("changed (wdd's mathematics = as in 0.1.0)", "b"),
        ("changed (wdd's mathematics = current)", "c"),
    ]
    edited = arm("c", BASE, {"code": {"net.py": "2"}}, lr=0.2)
    assert report.compare(
        study(tmp_path / "two", arm("a", BASE, old), arm("b", BASE, new, lr=0.1), edited)
    ).empty


def test_a_run_done_again_since_format_1_is_not_dropped_as_a_repeat(tmp_path):
    for folder, error, code in [("a", 0.1, None), ("b", 0.2, {"my.py": "1"})]:
        write_run(tmp_path / folder, settings("my.Rule"), error, code=code)
    assert rows(report.cells(wdd.load_runs(tmp_path)), "experiment", "error") == [
        ("plain fits (my.py = unrecorded)", 0.1),
        ("plain fits (my.py = 1)", 0.2),
    ]


def test_a_loss_has_its_own_margin_and_units(tmp_path):
    runs = study(tmp_path, arm("a", 1.7 + BASE), arm("b", 1.7 + WORSE, lr=0.1), **TEXT)
    assert rows(report.compare(runs), "verdict", "margin", "metric") == [
        ("different", 0.02, "final_test_loss")
    ]
    assert report.compare(runs, margin=0.5)["verdict"].tolist() == ["equivalent"]
    assert report.conclusions(runs) == "b is worse than a (by 0.05 in test loss)."


@pytest.mark.parametrize("finished", [-3.0, 0.0, 0.001, 1.0, 500.0])
def test_a_diverged_run_ranks_below_every_finished_one(tmp_path, finished):
    fields = {"metric": "error" if finished == 1 else "mse"}
    runs = study(
        tmp_path, arm("a", [None] * 2), arm("a", [finished] * 2, lr=0.1), arm("b", [None] * 2, lr=1), **fields
    )
    assert rows(report.best_settings(runs), "method", "optimizer.lr") == [("a", 0.1)]
    if finished != 1:  # an error cannot be worse than 100%
        assert "b is worse than a (b diverged in 2 of 2 runs)" in report.conclusions(runs)


def test_a_tasks_own_error_need_not_be_a_share(tmp_path):
    runs = study(tmp_path, arm("a", 100 * BASE), arm("b", [None] * 4, lr=0.1), arm("c", 100 * WORSE, lr=0.2))
    text = report.conclusions(runs)
    assert "b is worse than a (b diverged in 4 of 4 runs)" in text
    assert "c is worse than a (by 5 in test error)" in text


def test_a_logged_loss_picks_the_best_setting_and_any_other_tag_is_read_at_the_tasks_best(tmp_path):
    def cell(name, errors, loss, norm, lr):
        return arm(name, errors, {"logged": {"test/loss": loss, "grad_norm/loss": norm}}, lr=lr)

    runs = study(
        tmp_path, cell("a", BASE, 1, 10, 0.1), cell("b", BASE, 3, 30, 0.2), cell("b", WORSE, 2, 5, 0.3)
    )
    assert report.compare(runs, metric="test/loss")["difference"].tolist() == [1]
    assert report.compare(runs, metric="grad_norm/loss")["difference"].tolist() == [20]
    assert (
        "With b at its best lr and a untuned, b is higher than a (by 20 in grad_norm/loss)"
        in report.conclusions(runs, metric="grad_norm/loss")
    )


def test_a_run_that_lacks_the_tag_is_left_out_and_has_not_diverged(tmp_path):
    runs = study(tmp_path, arm("a", BASE, {"logged": {"val/loss": 1}}), arm("b", BASE, lr=0.1))
    assert rows(report.cells(runs, metric="val/loss"), "seeds", "diverged") == [(4, 0), (0, 0)]
    assert "with no finite val loss logged: 4 runs" in report.conclusions(runs, metric="val/loss")


def test_the_share_kept_is_what_the_runs_applied(tmp_path):
    runs = [
        (settings(weight_decay=0, seed=s), 0.2, {"decay_kept": kept}) for s, kept in enumerate([0.1, 0.2])
    ]
    assert rows(report.cells(study(tmp_path, runs)), "decay_kept", "negligible") == [
        (pytest.approx(0.15), False)
    ]


@pytest.mark.parametrize(
    ("weak", "strong", "opening", "status"),
    [
        (
            0,
            0.3,
            "is worse than AdamW at λ = 30 (by 30 points of test error), and no different at λ = 0.1",
            "holds only for weak decay",
        ),
        (0, 0, "is no different from AdamW at λ = 0.1 and 30", "holds"),
        (
            -0.1,
            -0.05,
            "is better than AdamW at λ = 0.1 and 30 (by up to 10 points of test error)",
            "does not hold",
        ),
        (0.3, 0, "is worse than AdamW at λ = 0.1 (by 30 points", "holds only at some settings"),
        (
            0.01,
            0.3,
            "is worse than AdamW at λ = 30 (by 30 points of test error), and undecided",
            "fails for strong decay",
        ),
    ],
)
def test_the_opening_says_whether_the_first_claim_holds(tmp_path, weak, strong, opening, status):
    arms = [
        arm("adamw", BASE, weight_decay=wd)
        + arm("adamw_fwd", WORSE - 0.05 + gap, decay="fixed", weight_decay=wd)
        for wd, gap in {0.1: weak, 30: strong}.items()
    ]
    first = report.conclusions(study(tmp_path, *arms)).partition("\n")[0]
    assert first.startswith(f"Fixed decay {opening}")
    assert first.endswith(
        f"100 epochs on cifar10, the paper's first claim, that the two perform alike, {status}."
    )


def test_a_tie_where_decay_is_negligible_is_called_that(tmp_path):
    def rules(weight_decay, gap):
        fixed = arm("adamw_fwd", WORSE - 0.05 + gap, decay="fixed", weight_decay=weight_decay)
        return arm("adamw", BASE, weight_decay=weight_decay) + fixed

    text = report.conclusions(study(tmp_path / "both", rules(1e-5, 0), rules(30, 0.3)))
    assert "perform alike, holds only where decay is negligible." in text
    text = report.conclusions(study(tmp_path / "weak", rules(1e-5, 0)))
    assert "no different from AdamW in test error, but decay is negligible in both." in text
    assert text.endswith("perform alike, is not tested, since decay is negligible.")
    schedules = arm("a", BASE, weight_decay=0), arm("b", BASE, weight_decay=0, schedule__shape="constant")
    assert "decay" not in report.conclusions(study(tmp_path / "schedules", *schedules))


TEN_CLASSES = {"data_facts": {"classes": list("0123456789")}}
OF_65_TOKENS = TEXT | {"data_facts": {"vocab_size": 65}}


@pytest.mark.parametrize(
    ("fields", "first", "second", "verdict"),
    [
        (TEN_CLASSES, 0.9, 0.897, "no verdict"),
        (TEN_CLASSES, 0.88, 0.88, "equivalent"),
        (TEN_CLASSES, 0.5, 0.9, "different"),
        (TEN_CLASSES, None, 0.9, "different"),
        (OF_65_TOKENS, np.log(65), np.log(65), "no verdict"),
        (OF_65_TOKENS, 5.0, 5.0, "equivalent"),
        ({}, 0.9, 0.9, "equivalent"),
    ],
)
def test_a_tie_in_which_nothing_was_learned_is_no_evidence(tmp_path, fields, first, second, verdict):
    a, b = ([score and score + seed / 10_000 for seed in range(3)] for score in (first, second))
    runs = study(tmp_path, arm("a", a), arm("b", b, lr=0.1), **fields)
    assert report.compare(runs)["verdict"].tolist() == [verdict]
    said = "b cannot be judged against a: neither does better than guessing."
    assert (report.conclusions(runs) == said) == (verdict == "no verdict")


def test_ties_at_negligible_decay_and_at_chance_do_not_test_the_first_claim(tmp_path):
    arms = [
        arm(name, scores, decay=decay, weight_decay=weight_decay)
        for name, decay in (("adamw", "decoupled"), ("adamw_fwd", "fixed"))
        for weight_decay, scores in ((1e-5, BASE), (30, [0.9] * 4))
    ]
    text = report.conclusions(study(tmp_path, *arms, **TEN_CLASSES))
    assert text.startswith("Fixed decay is no different from AdamW at λ = 1e-5. ")
    assert "perform alike, is not tested" in text


@pytest.mark.parametrize(
    ("weight_decays", "status"),
    [
        ([0.1], "does not hold as run, though a fair test would tune λ for both"),
        ([1e-6, 1e-5], "is not tested, since decay is negligible in every run of AdamW"),
        ([1e-5, 0.1], "does not hold"),
    ],
)
def test_the_second_claim_needs_decay_that_acts_and_is_tuned(tmp_path, weight_decays, status):
    arms = [
        arm("adamw", BASE, weight_decay=wd) + arm("adam", WORSE, decay="l2", weight_decay=wd)
        for wd in weight_decays
    ]
    assert f"the two is small, {status}." in report.conclusions(study(tmp_path, *arms))


@pytest.mark.parametrize(
    ("effect_of_decay", "status"),
    [
        (0.002, "is not tested, since λ hardly changes the best test error of Adam with L2 or AdamW."),
        (0.05, "holds. Tuning lr and λ one at a time loses 0 points with Adam with L2 and 0 points with"),
    ],
)
def test_the_third_claim_needs_a_grid_on_which_both_axes_matter(tmp_path, effect_of_decay, status):
    arms = [
        arm(name, scores + lr + effect_of_decay * wd, decay=decay, lr=lr, weight_decay=wd)
        for name, decay, scores in (("adam", "l2", BASE), ("adamw", "decoupled", WORSE))
        for lr in (0.001, 0.1)
        for wd in (0.1, 1)
    ]
    runs = study(tmp_path, *arms)
    text, is_flat = report.conclusions(runs), "not tested" in status
    assert f"makes tuning easier, {status}" in text
    assert text.startswith("With each at its best lr and λ, ")
    assert ("all score alike, so try a wider range" in text) == is_flat
    assert ("no test of the claim" in report.verdicts(runs)["notes"].iloc[-1]) == is_flat


@pytest.mark.parametrize(
    ("gaps", "opening"),
    [
        ([-0.02, 0.01, -0.012, 0.014], "It is undecided whether b differs from a. So far the test error of"),
        ([-0.008, -0.01, -0.012, -0.006], "b has a lower test error than a (by 0.9 points), but perhaps"),
    ],
)
def test_only_a_verdict_says_better_or_worse(tmp_path, gaps, opening):
    runs = study(tmp_path, arm("a", BASE), arm("b", BASE + np.array(gaps), lr=0.1))
    text = report.conclusions(runs)
    assert text.startswith(opening)
    assert "better" not in text + report.compare(runs)["notes"][0]


def test_the_seeds_needed_name_the_setting_that_they_may_decide(tmp_path):
    noise = np.array([0.01, -0.01, 0.01, -0.01])
    arms = [
        arm("adamw", BASE, weight_decay=wd) + arm("adamw_fwd", BASE + gap, decay="fixed", weight_decay=wd)
        for wd, gap in {0.1: noise + 0.01, 1: noise, 30: WORSE - BASE}.items()
    ]
    assert "seeds per method may decide it at λ = 1." in report.conclusions(study(tmp_path, *arms))


@pytest.mark.parametrize(
    ("own", "has_one_share"),
    [
        ({"weight_decay": 0, "lr_scale": 10}, True),
        ({"lr_scale": 1}, True),
        ({"weight_decay": 3}, False),
        ({"lr_scale": 10}, False),
        ({"optimizer": "torch.optim.Muon"}, False),
    ],
)
def test_decay_is_not_called_negligible_beside_a_group_that_decays_apart(tmp_path, own, has_one_share):
    flags = {f"groups__head__{flag}": value for flag, value in own.items()}
    runs = study(tmp_path, arm("a", BASE, weight_decay=1e-3, groups=["head"], **flags))
    assert report.cells(runs)["negligible"].tolist() == [has_one_share]


@pytest.mark.parametrize("flag", ["trainer.max_epochs", "trainer.limit_train_batches", "ranks"])
def test_more_training_is_not_tuning(tmp_path, flag):
    runs = study(tmp_path, arm("a", WORSE, **{flag: 2}), arm("a", BASE, **{flag: 4}))
    assert rows(report.compare(runs), "method", "verdict") == [(f"a ({flag} = 4)", "different")]


def test_an_open_question_says_how_to_close_it(tmp_path):
    noisy = BASE + np.array([0.01, -0.01, 0.012, -0.008])
    runs = study(tmp_path, arm("a", BASE), arm("a", WORSE, lr=0.1), arm("b", WORSE), arm("b", noisy, lr=0.1))
    text = report.conclusions(runs)
    assert f"about {report.compare(runs)['seeds_needed'][0]} seeds per method may decide it" in text
    assert "The best lr was the lowest tried for a (0.001): try a lower lr." in text
    assert "The best lr was the highest tried for b (0.1): try a higher lr." in text


def test_a_wrapped_optimizer_is_tuned_on_its_own_lr(tmp_path):
    lion = {"optimizer": "wdd.Decayed", "optimizer__optimizer": "my.Lion"}
    wrapped = arm("adamw", WORSE, **lion) + arm("adamw", BASE, lr=0.1, **lion)
    for at, (flags, error, fields) in enumerate(wrapped):
        write_run(tmp_path / str(at), flags, error, **fields)
        result = tmp_path / str(at) / "result.json"
        result.write_text(result.read_text().replace('"optimizer.lr"', '"optimizer.optimizer.lr"'))
    runs = wdd.load_runs(tmp_path)
    assert report.best_settings(runs)["command"][0].endswith(" --optimizer.optimizer.lr 0.1")
    assert report.conclusions(runs).startswith("Lion with decoupled decay is the only method here")


def test_of_many_methods_the_best_open_the_report_and_the_rest_are_counted(tmp_path):
    arms = [arm(f"m{at}", WORSE - at / 50, optimizer__eps=at) for at in range(1, 7)]
    first, *_, last = report.conclusions(study(tmp_path, arm("old", BASE), *arms)).split("\n\n")
    assert first.startswith("m6 is better than old (by 7 points")
    assert last == "The tables compare 2 more with old: 1 worse and 1 undecided."
