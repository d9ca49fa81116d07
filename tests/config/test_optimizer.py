from pkgutil import resolve_name

import pytest
import torch
from lightning.pytorch import LightningModule, Trainer

import wdd
from tests.decay.cases import Blend
from wdd.config.optimizer import DEFAULTS, OptimizerConfig
from wdd.config.run import RunConfig
from wdd.config.trainer import TrainerConfig
from wdd.decay.rules import RULES
from wdd.errors import InputError


def rule_of(flags):
    return OptimizerConfig.read(flags).rule


def after_a_step(optimizer_class, weight_decay, gradient, **arguments):
    weight = torch.tensor([[1.0, -2.0], [3.0, 0.5]], dtype=torch.float64, requires_grad=True)
    weight.grad = gradient(weight.detach())
    optimizer_class([weight], lr=0.01, weight_decay=weight_decay, **arguments).step()
    return weight.detach()


@pytest.mark.parametrize(
    ("path", "arguments"),
    [(path, {}) for path in DEFAULTS if path != "wdd.Decayed"]
    + [(f"torch.optim.{name}", {"decoupled_weight_decay": True}) for name in ("Adam", "NAdam", "RAdam")],
)
def test_each_listed_optimizer_follows_its_rule(path, arguments):
    optimizer_class = resolve_name(path)
    defaults = optimizer_class([torch.ones(2, 2, requires_grad=True)]).defaults
    assert (defaults["lr"], defaults["weight_decay"]) == DEFAULTS[path][1:]

    rule = rule_of({"optimizer": path} | {f"optimizer.{name}": value for name, value in arguments.items()})
    if rule.in_gradient:
        expected = after_a_step(optimizer_class, 0, lambda weight: 0.5 * weight, **arguments)
    else:
        assert rule == RULES["decoupled"]
        expected = after_a_step(optimizer_class, 0, torch.zeros_like, **arguments) * (1 - 0.01 * 0.5)
    torch.testing.assert_close(after_a_step(optimizer_class, 0.5, torch.zeros_like, **arguments), expected)


@pytest.mark.parametrize(
    ("optimizer", "decay", "rule"),
    [
        ("wdd.optim.adam.Adam", {}, RULES["decoupled"]),
        ("torch.optim.adam.Adam", {}, RULES["l2"]),
        ("AdamW", {}, RULES["decoupled"]),
        ("Adam", {}, None),
        ("bitsandbytes.optim.Adam", {}, None),
        ("torch_optimizer.Adafactor", {}, None),
        ("mine.Optimizer", {"": 0.9}, None),
        ("mine.Adam", {"": "fixed"}, RULES["fixed"]),
        ("wdd.SGD", {"": "tests.decay.cases.Blend", ".fixed_share": 0.2}, Blend(0.2)),
        ("wdd.SGD", {"": "wdd.PowerRule", ".lr_power": 1, ".schedule_power": 3}, wdd.PowerRule(1, 3)),
    ],
)
def test_the_rule_of_a_config(optimizer, decay, rule):
    flags = {f"optimizer.decay{suffix}": value for suffix, value in decay.items()}
    assert rule_of({"optimizer": optimizer} | flags) == rule


@pytest.mark.parametrize(
    ("decay", "cause"),
    [
        ("fxed", "one of l2"),
        (None, "one of l2"),
        ("nowhere.Rule", "cannot import"),
        ("wdd.Missing", "cannot import"),
        ("pathlib.Path", "not a subclass"),
        ("wdd.PowerRule", "lr_power"),
    ],
)
def test_a_bad_rule_is_refused(decay, cause):
    with pytest.raises(InputError, match=cause):
        rule_of({"optimizer": "wdd.Adam", "optimizer.decay": decay})


def test_an_unknown_schedule_option_is_refused():
    with pytest.raises(InputError, match=r"--schedule\.warmup is not a setting.*warmup_"):
        RunConfig.read({"schedule.warmup": 3})


class Counted(LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(()))

    def training_step(self, batch):
        return self.weight * batch

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "options",
    [
        {"max_epochs": 2, "accumulate_grad_batches": 3},
        {"max_epochs": 2, "max_steps": 9},
        {"max_epochs": -1, "max_steps": 16},
        {"max_epochs": 2, "limit_train_batches": 0.5, "accumulate_grad_batches": 2},
        {"max_epochs": 2, "limit_train_batches": 1},
        {"max_epochs": 2, "limit_train_batches": 1.0, "max_steps": 50},
    ],
)
def test_the_length_is_lightnings(options):
    trainer = Trainer(accelerator="cpu", barebones=True, **options)
    trainer.fit(Counted(), torch.utils.data.DataLoader(range(7)))
    flags = {f"trainer.{name}": value for name, value in options.items()}
    assert TrainerConfig.read(flags).length(7).total_steps == trainer.global_step
