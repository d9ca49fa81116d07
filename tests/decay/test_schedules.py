import math
from itertools import pairwise

import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st
from torch.optim import lr_scheduler

from tests.decay.cases import schedules
from wdd.decay.quadrature import nodes
from wdd.decay.schedules import DecaySchedule, Schedule
from wdd.errors import InputError


def multipliers(schedule, steps_per_epoch, total_steps):
    return [schedule.multiplier(step, steps_per_epoch, total_steps) for step in range(total_steps)]


@pytest.mark.parametrize(
    ("options", "scheduler", "arguments", "every"),
    [
        ({}, lr_scheduler.CosineAnnealingLR, (20,), 5),
        ({"interval": "step", "floor": 0.1}, lr_scheduler.CosineAnnealingLR, (100, 0.1), 1),
        ({"restart_epochs": 3, "restart_growth": 2}, lr_scheduler.CosineAnnealingWarmRestarts, (3, 2), 5),
        ({"restart_epochs": 1.4, "interval": "step"}, lr_scheduler.CosineAnnealingWarmRestarts, (7,), 1),
        ({"shape": "step", "drop_epochs": 8}, lr_scheduler.StepLR, (8, 0.1), 5),
        ({"shape": "constant", "warmup_epochs": 2}, lr_scheduler.LinearLR, (0.1, 1, 9), 1),
        ({"shape": "constant", "warmup_steps": 10}, lr_scheduler.LinearLR, (0.1, 1, 9), 1),
        ({"shape": "linear"}, lr_scheduler.PolynomialLR, (20,), 5),
        ({"shape": "linear", "interval": "step", "floor": 0.1}, lr_scheduler.LinearLR, (1, 0.1, 100), 1),
    ],
)
def test_schedules_match_torch(options, scheduler, arguments, every):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1.0)
    reference, expected = scheduler(optimizer, *arguments), []
    for _ in range(100 // every):
        expected += reference.get_last_lr() * every
        optimizer.step()
        reference.step()
    assert multipliers(Schedule(**options), 5, 100) == pytest.approx(expected)


def test_wsd_is_flat_until_its_cooldown():
    found = multipliers(Schedule("wsd", warmup_steps=2, cooldown=0.4, floor=0.2), None, 10)
    assert found == pytest.approx([0.5, 1, 1, 1, 1, 1, 1, 0.8, 0.6, 0.4])


@pytest.mark.parametrize(
    ("options", "steps_per_epoch"),
    [
        ({}, 100),
        ({}, 250),
        ({}, None),
        ({"warmup_epochs": 1}, 50),
        ({"restart_epochs": 1, "restart_growth": 2}, 50),
        ({"shape": "linear"}, 100),
        ({"shape": "wsd"}, 25),
    ],
)
def test_a_schedule_that_would_never_move_by_epoch_moves_by_step(options, steps_per_epoch):
    assert Schedule(**options).falls_back_to_steps(steps_per_epoch, 100)
    found = multipliers(Schedule(**options), steps_per_epoch, 100)
    assert found == multipliers(Schedule(interval="step", **options), steps_per_epoch, 100)
    assert found[-1] < 0.52


def test_a_schedule_that_moves_by_epoch_is_left_to_do_so():
    assert not Schedule().falls_back_to_steps(50, 100)
    assert multipliers(Schedule(), 50, 100) == pytest.approx([1] * 50 + [0.5] * 50)


@pytest.mark.parametrize(
    ("options", "cause"),
    [({"warmup_epochs": 1}, "counted in steps"), ({"warmup_steps": 100}, "not shorter than the run")],
)
def test_a_schedule_that_does_not_fit_the_run_is_refused(options, cause):
    with pytest.raises(InputError, match=cause):
        Schedule(**options).require_fits(None, 100)


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [
        (DecaySchedule(), lambda t: 0.04),
        (DecaySchedule("cosine", 0.4), lambda t: 0.04 + 0.36 * math.sin(math.pi * t / 200) ** 2),
        (DecaySchedule("cosine"), lambda t: 0.04 * math.cos(math.pi * t / 200) ** 2),
        (DecaySchedule("linear", 0.14, until=0.55), lambda t: (0.04 + t / 1000) * (t < 55)),
        (DecaySchedule(until=0.9), lambda t: 0.04 * (t < 90)),
    ],
)
def test_decay_schedules_follow_their_formulas(schedule, expected):
    found = [schedule.weight_decay(0.04, step, 100) for step in range(100)]
    assert found == pytest.approx([expected(step) for step in range(100)])


@pytest.mark.parametrize(
    ("own", "main", "exempt", "last"),
    [
        (0, 0.04, False, 0),
        (0, 0, True, 0),
        (0, 0, False, 0.4),
        (0.02, 0.04, False, 0.2),
        (0.1, 0, False, 0.4),
    ],
)
def test_a_groups_own_decay_keeps_its_ratio_to_the_main_groups(own, main, exempt, last):
    schedule = DecaySchedule("linear", final=0.4).for_group(own, main, exempt)
    assert schedule.weight_decay(own, 100, 100) == pytest.approx(last)


@pytest.mark.parametrize("options", [{"shape": "wsd"}, {"final": 0.1}, {"until": 0}, {"until": 90}])
def test_bad_decay_schedules_are_refused_by_flag(options):
    with pytest.raises(InputError, match=f"--decay_schedule.{next(iter(options))}"):
        DecaySchedule(**options)


def test_a_cosine_follows_the_warm_up_and_stays_at_its_floor():
    schedule = Schedule(interval="step", warmup_epochs=1, floor=0.2)
    found = [schedule.multiplier(step, 4, 12) for step in (0, 3, 4, 8, 12, 500)]
    assert found == pytest.approx([0.25, 1, 1, 0.6, 0.2, 0.2])


@pytest.mark.parametrize(
    ("options", "at_110"),
    [
        ({"shape": "step", "drop_epochs": 1.1}, 0.1),
        ({"interval": "step", "restart_epochs": 1.1}, 1),
        ({"shape": "constant", "warmup_epochs": 1.1}, 1),
    ],
)
def test_decimal_epochs_fall_on_whole_steps(options, at_110):
    found = multipliers(Schedule(**options), 100, 200)
    assert found[110] == at_110
    assert (found[109] == at_110) == ("warmup_epochs" in options)


@pytest.mark.parametrize(
    "options",
    [
        {"shape": "poly"},
        {"cooldown": 0.1},
        {"cooldown": 0, "shape": "wsd"},
        {"warmup_steps": 2.5},
        {"warmup_steps": math.inf},
        {"warmup_steps": 10, "warmup_epochs": 1},
        {"floor": 2},
        {"floor": math.nan},
        {"floor": "0,1"},
        {"floor": None},
        {"warmup_epochs": True},
        {"drop_epochs": 3},
        {"shape": "step"},
        {"restart_growth": 2},
        {"restart_epochs": 1},
    ],
)
def test_bad_options_are_refused_by_flag(options):
    with pytest.raises(InputError, match=f"--schedule.{next(iter(options))}"):
        Schedule(**options)


@given(schedules, st.integers(1, 9), st.integers(15, 200))
def test_stretches_cover_the_run_and_move_one_way(schedule, steps_per_epoch, total_steps):
    found = multipliers(schedule, steps_per_epoch, total_steps)
    stretches = dict.fromkeys(
        schedule.stretch(step, steps_per_epoch, total_steps) for step in range(total_steps)
    )
    assert [step for stretch in stretches for step in stretch] == list(range(total_steps))
    assert 0 <= min(found) <= max(found) <= 1
    for stretch in stretches:
        moves = [found[after] - found[before] for before, after in pairwise(stretch)]
        assert all(move >= 0 for move in moves) or all(move <= 0 for move in moves)


def assert_sums_agree(schedule, steps_per_epoch, total_steps, rel):
    every, some = (
        multipliers(schedule, steps_per_epoch, total_steps),
        nodes(schedule, steps_per_epoch, total_steps),
    )
    for power in (0, 1, 2):
        found = math.fsum(node.weight * node.multiplier**power for node in some)
        assert found == pytest.approx(math.fsum(s**power for s in every), rel=rel)
    assert max(every) == max(node.multiplier for node in some)
    assert min(every) == pytest.approx(min(node.multiplier for node in some), abs=rel)
    assert (some[0].step, some[-1].step) == (0, total_steps - 1)


@given(schedules, st.integers(1, 9), st.integers(1, 200))
def test_short_runs_are_summed_exactly(schedule, steps_per_epoch, total_steps):
    assume(total_steps < 60 * steps_per_epoch * (schedule.restart_epochs or total_steps))
    assert_sums_agree(schedule, steps_per_epoch, total_steps, rel=1e-12)


@pytest.mark.parametrize(
    ("options", "steps_per_epoch", "rel"),
    [
        ({}, 391, 1e-12),
        ({"interval": "step", "warmup_epochs": 2}, 1000, 1e-10),
        ({"interval": "step", "restart_epochs": 1}, 200, 1e-5),
        ({}, 7, 1e-5),
        ({"restart_epochs": 2, "warmup_epochs": 3}, 3, 1e-12),
        ({"restart_epochs": 2.5}, 3, 1e-5),
        ({"restart_epochs": 1.37, "interval": "step"}, 10, 1e-2),
        ({"restart_epochs": 1, "restart_growth": 1.05, "interval": "step"}, 20, 1e-5),
        ({"shape": "step", "drop_epochs": 1, "drop_factor": 0.99}, 10, 1e-3),
    ],
)
def test_long_runs_are_summed_closely(options, steps_per_epoch, rel):
    assert_sums_agree(Schedule(**options), steps_per_epoch, 78_200, rel)


def test_the_work_does_not_grow_with_the_restarts():
    found = nodes(Schedule(interval="step", restart_epochs=2), 98, 98 * 10**5)
    assert len(found) < 10_000
    assert sum(node.weight * node.multiplier for node in found) == pytest.approx(50_000 * 197 / 2, rel=1e-5)


def test_the_work_does_not_grow_with_the_run():
    found = nodes(Schedule(interval="step"), 10**6, 10**10)
    assert len(found) < 10_000
    assert sum(node.weight * node.multiplier for node in found) == pytest.approx((10**10 + 1) / 2, rel=1e-10)
