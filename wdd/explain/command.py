"""The command line of `wdd explain`."""

import json
from difflib import get_close_matches
from functools import partial
from pathlib import Path
from typing import Any

from wdd.config.arguments import TEXT_FLAGS, Layer, read_layers
from wdd.config.fields import typed
from wdd.config.files import parse_yaml
from wdd.config.flags import Flags, stack
from wdd.config.optimizer import OptimizerConfig
from wdd.config.parser import Parser
from wdd.config.run import SECTIONS, RunConfig
from wdd.config.trainer import DEFAULT_EPOCHS
from wdd.decay.forecast import Forecast, forecast
from wdd.decay.plot import figure_path, plot_effective, save_figure
from wdd.decay.rules import RULES
from wdd.decay.wording import line, number
from wdd.errors import InputError, require
from wdd.explain.answer import Answer
from wdd.explain.epoch import DATA_FLAGS, Epoch

DESCRIPTION = f"""Say what a decay setting will do, with no training.

the setting (a later flag wins):
  --config FILE        a config of `fit`, or a run's config.yaml; repeat it to stack
  --decay RULE         {", ".join(RULES)},
                       or your own rule's import path (default: decoupled)
  --lr N               the peak learning rate, α
  --weight_decay N     λ
  --epochs N           the length of the run (default: {DEFAULT_EPOCHS})
  --batch_size N       with --train_size, gives the steps in an epoch
  --train_size N       training examples
  --schedule.* VALUE   as in `fit`, like its other dotted flags (default: a cosine by epoch)"""
EXAMPLE = """wdd explain --decay fixed --lr 1e-3 --weight_decay 1e-2 --epochs 100 --steps_per_epoch 98
  wdd explain --config adamw.yaml --new_batch_size 2048"""

_SHORT = {
    "--decay": "--optimizer.decay",
    "--lr": "--optimizer.lr",
    "--weight_decay": "--optimizer.weight_decay",
    "--epochs": "--trainer.max_epochs",
    "--batch_size": "--data.batch_size",
    "--train_size": "--data.train_size",
}
_OF_OPTIMIZER = ("decay", "lr", "weight_decay", "decoupled_weight_decay", "momentum")
_OF_TRAINER = ("max_epochs", "max_steps", "accumulate_grad_batches", "limit_train_batches")
_READ = (
    *(f"optimizer.{name}" for name in _OF_OPTIMIZER),
    *(f"trainer.{name}" for name in _OF_TRAINER),
    *DATA_FLAGS,
)


def main(argv: list[str]) -> int:
    options, setting = _parser().parse_known_args(argv)
    plot = None if options.plot is None else figure_path(options.plot)
    layers = read_layers([_spelled_out(word) for word in setting])
    for layer in layers:
        for flag in layer.flags:
            _check_spelling(flag, layer)
    flags = {flag: _unquoted(flag, value) for flag, value in stack(layer.flags for layer in layers).items()}

    epoch = Epoch(flags, options.steps_per_epoch, of_fit=any(layer.origin for layer in layers))
    run = _forecast(flags, epoch)
    answer = Answer(run, epoch.resized(options.new_batch_size, options.new_train_size), _sgd_momentum(flags))
    if plot:
        _draw(answer, plot)
    if options.json:
        print(json.dumps(answer.as_dict(), indent=2, allow_nan=False))
        return 0
    typed = [flag for layer in layers if not layer.origin for flag in layer.flags]
    notes = {
        "ignored": ", ".join(f"--{flag}" for flag in typed if not _is_read(flag)),
        "figure": options.plot,
    }
    print(*answer.lines([line(label, text) for label, text in notes.items() if text]), sep="\n")
    return 0


def _parser() -> Parser:
    parser = Parser("explain", DESCRIPTION, EXAMPLE)
    parser.usage = "wdd explain [--config FILE] [options]"
    add_count = partial(parser.add_argument, type=int, metavar="N")
    add_count("--steps_per_epoch", help="optimizer steps in an epoch (default: from the sizes)")
    add_count("--new_batch_size", help="give the λ that keeps the timescale at this batch size")
    add_count("--new_train_size", help="the same for this many training examples")
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.add_argument("--plot", metavar="FILE", help="draw the factor by epoch, as .png, .pdf or .svg")
    return parser


def _spelled_out(word: str) -> str:
    flag, equals, value = word.partition("=")
    return _SHORT.get(flag, flag) + equals + value


def _unquoted(flag: str, value: Any) -> Any:
    """As in `fit`, a number in quotes is that number."""
    is_quoted = isinstance(value, str) and _is_read(flag) and flag not in TEXT_FLAGS
    return parse_yaml(value, f"--{flag}") if is_quoted else value


def _is_read(flag: str) -> bool:
    return flag in (*_READ, "optimizer") or flag.startswith(("schedule.", "optimizer.decay."))


def _check_spelling(flag: str, layer: Layer) -> None:
    """Listing every flag of `fit` takes torch, but a near miss of one that counts here must not pass."""
    if _is_read(flag):
        return
    origin = layer.origin and f"{layer.origin}: "
    section, dot, name = flag.partition(".")
    if dot:
        require(section in SECTIONS, f"{origin}--{flag} is in none of the sections {', '.join(SECTIONS)}")
    elif not layer.origin:
        require(
            flag in ("name", "seed_everything"), f"--{flag} is not a flag; `wdd explain --help` lists them"
        )
    siblings = [other.partition(".")[2] for other in _READ if other.startswith(f"{section}.")]
    if close := get_close_matches(name, siblings, n=1, cutoff=0.85):
        raise InputError(f"{origin}--{flag} is not a setting. Did you mean --{section}.{close[0]}?")


def _forecast(flags: Flags, epoch: Epoch) -> Forecast:
    config = RunConfig.read(
        {"optimizer": "wdd.Adam"} | {flag: flags[flag] for flag in flags if _is_read(flag)}
    )
    rule = (optimizer := config.optimizers[0]).rule
    if rule is None:
        raise InputError(
            f"only a run can find out how {flags['optimizer']} decays: name its rule with --decay, "
            "or give the optimizer's full import path"
        )
    if "optimizer" in flags and optimizer.known_as:
        flags = {"optimizer.lr": optimizer.lr, "optimizer.weight_decay": optimizer.weight_decay} | flags
    missing = [f"--{name}" for name in ("lr", "weight_decay") if f"optimizer.{name}" not in flags]
    require(not missing, f"give {' and '.join(missing)}{'' if epoch.of_fit else ', or a --config'}")
    lr = amount(flags, "optimizer.lr")
    require(lr > 0, "--optimizer.lr must be above 0")
    return forecast(
        rule,
        lr=lr,
        weight_decay=amount(flags, "optimizer.weight_decay"),
        schedule=config.schedule,
        steps_per_epoch=epoch.steps(),
        total_steps=config.trainer.total_steps(epoch.steps()),
    )


def amount(flags: Flags, flag: str) -> float:
    value = typed(flag, flags[flag], float)
    require(
        value is not None and 0 <= value < float("inf"),
        f"--{flag} must be a number of at least 0, not {value}",
    )
    return value


def _sgd_momentum(flags: Flags) -> float | None:
    if not (OptimizerConfig.read({"optimizer": "wdd.Adam"} | flags).known_as or "").endswith(".SGD"):
        return None
    momentum = amount({"optimizer.momentum": 0.0} | flags, "optimizer.momentum")
    require(momentum < 1, f"--optimizer.momentum must be under 1, not {momentum}")
    return momentum


def _draw(answer: Answer, path: Path) -> None:
    from matplotlib.figure import Figure

    run = answer.run
    require(run.effective_first, "--plot has no factor to draw: it is 0, or depends on the gradients")
    # Beside it, the paper's Eq. 1 and Eq. 2 at the same strength.
    others = [answer.matches[name].run for name in ("fixed", "decoupled")]
    runs = [run, *(other for other in others if other and other.rule != run.rule)]
    figure = Figure(figsize=(6.4, 4), layout="constrained")
    axes = figure.subplots()
    plot_effective(axes, {f"{one.rule.name}, λ = {number(one.weight_decay)}": one for one in runs})
    axes.set_title(f"{run.schedule.shape.capitalize()} schedule, peak lr {number(run.lr)}")
    axes.grid(alpha=0.3)
    save_figure(figure, path)
