"""The manual's ideas, each against a bare loop that spells out its equation."""

import copy
import math
from pathlib import Path

import pytest
import torch
import torchvision
from torch.nn.functional import cross_entropy

from tests import networks
from tests.running import (
    TINY,
    assert_same_run,
    checkpoint,
    config_of,
    curves,
    fit,
    result,
    save_files_of,
    wdd,
)
from wdd.config.groups import forecasts
from wdd.data import Place, load_data
from wdd.tasks.scheduler import RunScheduler
from wdd.training.optimizers import build_optimizer

PLAIN = ["--model.network_args.dropout", 0, "--trainer.precision", 64, "--optimizer.decay", "decoupled"]
STEPS = 15


@pytest.fixture(autouse=True)
def ideas(workplace):
    save_files_of("docs/ideas.md")
    Path("head.yaml").write_text("groups: {head: {match: '5.*', lr_scale: 3, weight_decay: 0.5}}")


def bare_loop(shrink, optimizer=torch.optim.Adam, lr=1e-2, scale=lambda name: 1):
    """θ ← θ − shrink(name, step, lr, θ, update) + update, where torch's optimizer gives the update."""
    batches = load_data(config_of(*TINY).data).train_batches(0, Place())
    torch.manual_seed(0)
    params = dict((network := networks.tiny(10, dropout=0).double()).named_parameters())
    optimizer = optimizer([{"params": [param]} for param in params.values()])
    for step in range(STEPS):
        inputs, labels, _ = batches.batch(*divmod(step, 5))
        for name, group in zip(params, optimizer.param_groups, strict=True):
            group["lr"] = lr * scale(name) * (1 + math.cos(math.pi * (step // 5) / 3)) / 2
        optimizer.zero_grad()
        cross_entropy(network(inputs.double()), labels).backward()
        before = copy.deepcopy(params)
        optimizer.step()
        with torch.no_grad():
            for (name, param), group in zip(params.items(), optimizer.param_groups, strict=True):
                param -= shrink(name, step, group["lr"], before[name], param - before[name])
    return {f"network.{name}": value for name, value in network.state_dict().items()}


def ramp(step):
    return 0.4 + (0.04 - 0.4) * (1 + math.cos(math.pi * step / STEPS)) / 2


def is_head(name):
    return name.startswith("5.")


@pytest.mark.parametrize(
    ("arguments", "reference"),
    [
        (["-c", "ramp.yaml"], {"shrink": lambda name, step, lr, θ, update: lr * ramp(step) * θ}),
        (
            ["--optimizer", "torch.optim.AdamW", "--optimizer.lr", 1e-2, "-c", "ramp.yaml"],
            {"shrink": lambda name, step, lr, θ, update: lr * ramp(step) * θ},
        ),
        (["-c", "until.yaml"], {"shrink": lambda name, step, lr, θ, update: lr * (step < 13.5) * θ}),
        (["-c", "cautious.yaml"], {"shrink": lambda name, step, lr, θ, update: lr * θ * (update * θ <= 0)}),
        (
            ["-c", "wrapped.yaml"],
            {
                "shrink": lambda name, step, lr, θ, update: 1e-4 * θ,
                "optimizer": torch.optim.RMSprop,
                "lr": 1e-3,
            },
        ),
        (
            ["-c", "head.yaml", "-c", "ramp.yaml", "--model.decay_biases_and_norms", "false"],
            {
                "shrink": lambda name, step, lr, θ, _: (
                    lr * ramp(step) * (12.5 if is_head(name) else 1) * θ * (θ.ndim > 1)
                ),
                "scale": lambda name: 3 if is_head(name) else 1,
            },
        ),
        (
            ["-c", "wrapped.yaml", "-c", "head.yaml"],
            {
                "shrink": lambda name, step, lr, θ, update: (3e-3 * 0.5 if is_head(name) else 1e-4) * θ,
                "optimizer": torch.optim.RMSprop,
                "lr": 1e-3,
                "scale": lambda name: 3 if is_head(name) else 1,
            },
        ),
        (
            [
                *("--optimizer.weight_decay", 0, "--decay_schedule", "{shape: linear, final: 1.5}"),
                *("--groups.head", "{match: '5.*', weight_decay: 0}"),
            ],
            {"shrink": lambda name, step, lr, θ, update: lr * step / 10 * θ * (not is_head(name))},
        ),
    ],
)
def test_an_idea_is_its_equation_and_resumes_exactly(arguments, reference):
    Path("plain.yaml").write_text("optimizer.decay: decoupled")
    arguments = ["-c", "plain.yaml", *PLAIN[:-2], *arguments]
    folder = fit("unbroken", *arguments)
    torch.testing.assert_close(checkpoint(folder)["state_dict"], bare_loop(**reference), rtol=1e-7, atol=1e-9)
    for _ in range(3):
        assert (
            wdd("fit", *TINY, *arguments, "--run_dir", "run", "--trainer.max_time", "{microseconds: 1}")
            == 124
        )
    assert wdd("fit", "--run_dir", "run", "--model.network", "tests.networks.tiny") == 0
    assert_same_run("run", folder)
    assert result(fit("again", "-c", "run/config.yaml"))["identity"] == result(folder)["identity"]


@pytest.mark.parametrize(
    ("main", "group", "last"),
    [
        # This group takes every decayed weight, and leaves the main group only exempt ones.
        (0.04, "{match: ['0.weight', '5.weight'], weight_decay: 0.02}", 0.2),
        (0.04, "{match: '5.*', weight_decay: 0.02}", 0.2),
        (0, "{match: '5.*'}", 0.4),
        (0, "{match: '5.*', optimizer: wdd.SGD}", 0.4),
        (0, "{match: '5.*', weight_decay: 0}", 0),
        (0, "{match: '5.*', optimizer: wdd.SGD, optimizer.weight_decay: 0}", 0),
    ],
)
def test_a_run_and_its_forecast_agree_on_where_a_groups_decay_ends(main, group, last):
    ramp = ["--optimizer.weight_decay", main, "--decay_schedule", "{shape: linear, final: 0.4}"]
    config = config_of(*TINY, *ramp, "--groups.own", group, "--model.decay_biases_and_norms", "false")
    optimizer = build_optimizer(config, networks.tiny(10))
    RunScheduler(optimizer, config.schedule, config.decay_schedule, 5, STEPS).step(STEPS)
    ends = {group["name"]: group["weight_decay"] for group in optimizer.param_groups}
    predicted = forecasts(config, config.trainer.length(5))["own"].decay_schedule.final
    assert (ends["own"], predicted, ends["exempt"]) == pytest.approx((last, last, 0))


def test_a_group_with_its_own_optimizer_inherits_what_it_does_not_set_and_resumes():
    arguments = ["--groups.head.match", "*5.weight", "--groups.head.optimizer", "torch.optim.Muon"]
    arguments += ["--groups.head.lr_scale", 2, "--trainer.log_every_n_steps", 1]
    logged = curves(fit("unbroken", *arguments))
    assert (logged["lr/head"][0][1], logged["decay/effective/head"][-1][1]) == pytest.approx((0.02, 1))
    assert wdd("fit", *TINY, *arguments, "--run_dir", "run", "--trainer.max_time", "{microseconds: 1}") == 124
    assert_same_run(fit("run", *arguments), "unbroken")


def test_a_group_under_one_of_wdds_optimizers_has_the_main_rule_unless_it_names_one():
    groups = ["--groups.a.match", "5.*", "--groups.a.optimizer", "wdd.SGD", "--groups.b.match", "0.*"]
    groups += ["--groups.b.optimizer", "wdd.Adam", "--groups.b.optimizer.decay", "decoupled"]
    optimizer = build_optimizer(config_of(*TINY, *groups), networks.tiny(10))
    assert [group["decay"] for group in optimizer.param_groups] == ["fixed", "fixed", "decoupled"]


def test_the_first_match_wins_and_the_order_of_groups_is_part_of_the_identity():
    first, second = ["--groups.a.match", "5.*"], ["--groups.b.match", "*.weight"]
    one, other = config_of(*TINY, *first, *second), config_of(*TINY, *second, *first)
    sizes = [
        {
            group["name"]: len(group["params"])
            for group in build_optimizer(config, networks.tiny(10)).param_groups
        }
        for config in (one, other)
    ]
    assert sizes == [{"decayed": 1, "a": 2, "b": 2}, {"decayed": 1, "b": 3, "a": 1}]
    assert one.settings != other.settings


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--groups.head.match fc.*", "--groups.head.match"),
        ("--groups.a.match * --groups.b.match 5.*", "earlier groups"),
        ("--groups.head.lr_scale 2", "--groups.head.match is needed"),
        ("-c head.yaml --groups.head.lr_scal 2", "Did you mean --groups.head.lr_scale?"),
        ("-c head.yaml --groups.head.weight_decay 50", "--groups.head.weight_decay 50"),
        ("--groups.all.match * --groups.all.optimizer torch.optim.Muon", "--groups.all.optimizer"),
        ("--groups.exempt.match *", "choose another"),
        ("-c wrapped.yaml --optimizer.lr 0.1", "Did you mean --optimizer.optimizer.lr?"),
        ("-c wrapped.yaml --optimizer.optimizer.weight_decay 0.1", "weight_decay"),
        ("--optimizer wdd.Decayed", "--optimizer.optimizer"),
        ("--decay_schedule.shape linear --decay_schedule.final 500", "d = "),
    ],
)
def test_what_cannot_work_is_refused_before_training(capsys, flags, cause):
    assert wdd("fit", *TINY, *flags.split()) == 2
    assert cause in capsys.readouterr().err
    assert not Path("lightning_logs").exists()


def test_a_groups_settings_are_axes_of_a_sweep(capsys):
    grid = "{groups.head.lr_scale: [1, 2], groups.head.optimizer: [wdd.SGD, torch.optim.AdamW]}"
    Path("study.yaml").write_text(f"configs: [{{config: [demo.yaml, {TINY[-1]}, head.yaml]}}]\ngrid: {grid}")
    assert wdd("sweep", "study.yaml", "--dry_run") == 0
    assert "demo,head.lr_scale=2,head.optimizer=wdd.SGD,seed=0" in (out := capsys.readouterr().out)
    assert "4 to do" in out


def test_fine_tuning_starts_from_the_pretrained_weights_and_stays_near_them(monkeypatch):
    torch.manual_seed(1)
    pretrained = torchvision.models.resnet18().state_dict()
    monkeypatch.setattr("torchvision.models._api.load_state_dict_from_url", lambda *_, **__: pretrained)
    small = [
        "--data.image_size",
        32,
        "--data.train_size",
        32,
        "--data.test_size",
        10,
        "--trainer.max_epochs",
        2,
    ]
    # A step of Adam moves a weight by at most lr, while this decay takes it half of the way to its anchor.
    folder = fit(
        "run", "-c", "finetune.yaml", *small, "--optimizer.lr", 1e-6, "--optimizer.weight_decay", 5e5
    )
    weights, settings = checkpoint(folder)["state_dict"], result(folder)["settings"]
    torch.testing.assert_close(weights["network.conv1.weight"], pretrained["conv1.weight"], rtol=0, atol=3e-6)
    assert weights["network.fc.weight"].shape == (10, 512)
    assert (settings["data.mean"], settings["data.std"]) == ([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])


def test_a_normalisation_of_the_users_own_wins_over_the_networks():
    timm = ["--model.network", "timm.create_model", "--model.network_args.model_name", "resnet18.a1_in1k"]
    assert config_of(*TINY, *timm).data.mean == 0.5
    pretrained = config_of(*TINY, *timm, "--model.network_args.pretrained", "true", "--data.std", 0.5)
    assert (pretrained.data.mean, pretrained.data.std) == ((0.485, 0.456, 0.406), 0.5)
    assert pretrained.chosen["data.std"] == 0.5
