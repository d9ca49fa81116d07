"""The findings as Lightning's users see them, and the dashboard."""

import re
from pathlib import Path

import markdown
import pytest
import pytorch_optimizer
from lightning.pytorch.loggers import TensorBoardLogger
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins.custom_scalar.layout_pb2 import Layout

import wdd
from tests.callbacks.project import Project, fit, using
from wdd.callbacks import NormMonitor, WeightDecayMonitor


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
    assert "16.0 times as strong as at the highest lr (decay/effective is 8)" in html
    assert re.findall(r"<(\w+)", html) == ["p"]

    (config,) = events.Tensors("custom_scalars__config__")
    layout = Layout.FromString(config.tensor_proto.string_val[0])
    patterns = [
        tag for category in layout.category for chart in category.chart for tag in chart.multiline.tag
    ]
    shown = [[tag for tag in events.Tags()["scalars"] if re.match(pattern, tag)] for pattern in patterns]
    own = "decay/effective lr decay/kept decay/to_update"
    own += " grad_norm/regularized theorem1/bound grad_norm/loss weight_norm/total"
    results = [start.removesuffix(prefix) + tag for tag in ("train/loss", "val_acc")]
    assert shown == [[start + tag] for tag in own.split()] + [[tag] for tag in results]
