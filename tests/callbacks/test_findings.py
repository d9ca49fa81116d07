"""The findings and the dashboard."""

import math
import re
from pathlib import Path

import markdown
import pytest
import pytorch_optimizer
import torch
from lightning.pytorch.loggers import TensorBoardLogger
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins.custom_scalar.layout_pb2 import Layout

import wdd
from tests.callbacks.project import Project, fit, using
from wdd.callbacks import NormMonitor, WeightDecayMonitor, findings
from wdd.decay.schedules import Schedule
from wdd.monitor.reading import DecayReader

AdamW = torch.optim.AdamW
COSINE, WARM_UP = Schedule(), Schedule(interval="step", warmup_epochs=10)


def found(kind, schedule=COSINE, dtype=torch.float32, **options):
    """The findings, each with its first step, over the paper's 100 epochs of 98 steps."""
    weight = torch.nn.Parameter(torch.ones(2, 2, dtype=dtype))
    optimizer = kind([weight], **{"lr": 1e-3} | options)
    (group,), reader = optimizer.param_groups, DecayReader(optimizer)
    history, subject, peak = findings.new_history(1.0), findings.Subject(optimizer, group, None), group["lr"]
    first = {}
    for step in range(9800):
        group["lr"] = peak * schedule.multiplier(step, 98, 9800)
        for name, _ in findings.after_step(history, reader.read()[0], subject):
            first.setdefault(name, step)
    return {name: "end" for name, _ in findings.at_end(history, subject, is_main=True)} | first


@pytest.mark.parametrize("schedule", [COSINE, WARM_UP, Schedule(restart_epochs=10)])
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (AdamW, {"weight_decay": 1e-2}),
        (AdamW, {"weight_decay": 0.5}),
        (AdamW, {"weight_decay": 0.0}),
        (torch.optim.Adam, {"weight_decay": 1e-4}),
        (wdd.Adam, {"weight_decay": 1e-2}),
        (wdd.Adam, {"weight_decay": 1e-2, "decay": "corrected"}),
    ],
)
def test_a_healthy_run_has_none(kind, options, schedule):
    assert found(kind, schedule, **options) == {}


def test_the_papers_first_equation_explodes_when_s_is_under_a_tenth():
    epoch = math.ceil(100 * math.acos(2 * 0.1 - 1) / math.pi)
    assert found(wdd.Adam, weight_decay=1e-2, decay="fixed") == {"exploding": 98 * epoch}
    assert found(wdd.Adam, Schedule(floor=0.1), weight_decay=1e-2, decay="fixed") == {}
    assert list(found(pytorch_optimizer.Lion, weight_decay=1e-5, fixed_decay=True)) == ["exploding"]


def test_rounding_is_judged_at_the_peak_for_optimizers_that_suffer_from_it():
    assert found(AdamW, weight_decay=1e-5) == {"lost_to_rounding": 1, "too_weak": "end"}
    assert found(AdamW, WARM_UP, torch.bfloat16, weight_decay=0.1) == {"lost_to_rounding": 980}
    assert found(wdd.Adam, dtype=torch.bfloat16, weight_decay=0.1) == {}
    assert found(wdd.Adam, weight_decay=1e-5) == found(AdamW, weight_decay=1e-3) == {"too_weak": "end"}


def test_a_value_meant_for_another_rule_erases_the_weights():
    assert list(found(wdd.Adam, weight_decay=0.1, decay="independent")) == ["too_strong"]


def test_a_slow_start_and_an_exempt_group_are_not_too_weak(capsys):
    def optimizer(network):
        return AdamW(wdd.decay_groups(network), lr=0.01, weight_decay=0.5)

    fit(Project(optimizer, schedule=lambda step: 1e-7 if step < 4 else 1.0))
    assert capsys.readouterr().out == ""


def test_too_weak_gives_the_number_and_the_remedy(capsys):
    fit(Project(using(AdamW, lr=1e-3, weight_decay=0.1)))
    assert re.fullmatch(
        r"wdd, step 7: .* over 8 steps .* 0\.08% .* about 132 times\.\n", capsys.readouterr().out
    )


@pytest.mark.parametrize("kinds", [[WeightDecayMonitor], [NormMonitor], [NormMonitor, WeightDecayMonitor]])
def test_an_undetermined_decay_is_said_once_and_never_invented(kinds, capsys):
    log = fit(Project(using(pytorch_optimizer.AdamP, weight_decay=0.1)), monitors=[kind() for kind in kinds])
    assert capsys.readouterr().out.count("AdamP cannot be determined") == 1
    tags = {WeightDecayMonitor: {"lr"}, NormMonitor: {"grad_norm/loss", "weight_norm/total"}}
    assert set(log.curves) == set().union(*(tags[kind] for kind in kinds))


@pytest.mark.parametrize(("prefix", "start"), [("", ""), ("c++/", "run-c++/")])
def test_tensorboard_gets_the_finding_as_text_and_a_curve_for_every_chart(prefix, start, capsys):
    class Logging(Project):
        def on_train_epoch_end(self):
            self.log_dict({"train/loss": 1.0, "val_acc": 0.5})

    name = "<b>*a*</b> _b_"

    def optimizer(network):
        groups = [{"params": network[0].parameters(), "name": name}, {"params": network[2].parameters()}]
        return wdd.Adam(groups, lr=0.01, weight_decay=0.5, decay="fixed")

    logger = TensorBoardLogger(".", prefix="run" if prefix else "", default_hp_metric=False)
    monitors = [WeightDecayMonitor(prefix), NormMonitor(prefix, per_layer=True)]
    fit(Logging(optimizer, schedule=lambda step: 0.5**step), monitors=monitors, logger=logger)
    (printed,) = capsys.readouterr().out.splitlines()
    assert printed.startswith(f"wdd, step 4: The effective weight decay in group {name} is exploding")
    events = EventAccumulator(str(Path(logger.log_dir))).Reload()
    (text,) = events.Tensors(f"{prefix}findings/exploding/text_summary")
    html = markdown.markdown(text.tensor_proto.string_val[0].decode())
    assert "exploding: d/lr is 8, 16.0 times" in html and re.findall(r"<(\w+)", html) == ["p"]

    (config,) = events.Tensors("custom_scalars__config__")
    layout = Layout.FromString(config.tensor_proto.string_val[0])
    patterns = [
        tag for category in layout.category for chart in category.chart for tag in chart.multiline.tag
    ]
    shown = [[tag for tag in events.Tags()["scalars"] if re.match(pattern, tag)] for pattern in patterns]
    own = (
        "decay/effective lr decay/kept grad_norm/regularized theorem1/bound grad_norm/loss weight_norm/total"
    )
    results = [start.removesuffix(prefix) + tag for tag in ("train/loss", "val_acc")]
    assert shown == [[start + tag] for tag in own.split()] + [[tag] for tag in results]
