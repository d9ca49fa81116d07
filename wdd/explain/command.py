"""The command line of `wdd explain`."""

import json
from argparse import ArgumentTypeError
from contextlib import suppress
from functools import partial
from pathlib import Path

from wdd.config.fields import typed
from wdd.config.groups import forecasts, group_settings, why_no_forecast
from wdd.config.optimizer import OptimizerConfig
from wdd.config.parser import Parser
from wdd.config.run import MAIN_GROUP
from wdd.config.trainer import DEFAULT_EPOCHS
from wdd.decay.forecast import Forecast
from wdd.decay.plot import figure_path, plot_effective, save_figure
from wdd.decay.rules import RULES
from wdd.decay.wording import line, number
from wdd.errors import InputError, require
from wdd.explain.answer import Answer
from wdd.explain.question import Question, read_question

DESCRIPTION = f"""Say what a decay setting will do, with no training.

the setting (a later flag wins; a size may be written as 300e9):
  --config FILE        a config of `fit`, or a run's config.yaml; repeat it to stack
  --decay RULE         {", ".join(RULES)},
                       or your own rule's import path (default: decoupled)
  --lr N               the peak learning rate
  --weight_decay N     the strength of the decay, λ
  --epochs N           the length of the run (default: {DEFAULT_EPOCHS})
  --batch_size N       with --train_size, gives the steps in an epoch
  --train_size N       training examples
  --schedule.* VALUE   the learning-rate schedule, as in `fit` (default: a cosine by epoch)
  --decay_schedule.*, --groups.*, --optimizer.* and the other dotted flags of `fit` work too"""
EXAMPLE = """wdd explain --decay fixed --lr 1e-3 --weight_decay 1e-2 --epochs 100 --steps_per_epoch 98
  wdd explain --lr 6e-4 --weight_decay 0.1 --steps 100000 --schedule.shape linear
  wdd explain --config adamw.yaml --new_batch_size 2048"""


def main(argv: list[str]) -> int:
    options, setting = _parser().parse_known_args(argv)
    plot = None if options.plot is None else figure_path(options.plot)
    question = read_question(setting, options.steps, options.steps_per_epoch)
    groups = _forecasts(question)
    run = groups.pop(MAIN_GROUP)
    if isinstance(run, str):
        raise InputError(run)
    new_steps = question.sizes.resized(options.new_batch_size, options.new_train_size)
    answer = Answer(run, groups, new_steps, _sgd_momentum(question.config.optimizers[0]))
    if plot:
        _draw(answer, plot)
    if options.json:
        print(json.dumps(answer.as_dict(), indent=2, allow_nan=False))
    else:
        notes = question.notes | {"figure": options.plot}
        print(*answer.lines([line(label, text) for label, text in notes.items() if text]), sep="\n")
    return 0


def _parser() -> Parser:
    parser = Parser("explain", DESCRIPTION, EXAMPLE)
    parser.usage = "wdd explain [--config FILE] [options]"
    add_count = partial(parser.add_argument, type=_count, metavar="N")
    add_count("--steps", help="the length of a run that is counted in steps, with no epochs")
    add_count("--steps_per_epoch", help="optimizer steps in an epoch (default: from the sizes)")
    add_count("--new_batch_size", help="give the λ that keeps the timescale at this batch size")
    add_count("--new_train_size", help="the same for this many training examples")
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.add_argument("--plot", metavar="FILE", help="draw the effective factor, as .png, .pdf or .svg")
    return parser


def _count(text: str) -> int:
    with suppress(ValueError):
        if (value := float(text)) >= 1 and value.is_integer():
            return int(value)
    raise ArgumentTypeError(f"must be a whole number of at least 1, such as 5000 or 5e3, not {text!r}")


def _forecasts(question: Question) -> dict[str, Forecast | str]:
    """Each group's forecast, or why it has none."""
    settings = group_settings(question.config)
    for setting in settings.values():
        require(setting.lr is None or setting.lr > 0, f"--{setting.optimizer.flag}.lr must be above 0")
    found = forecasts(question.config, question.sizes.length())
    return {name: found[name] or why_no_forecast(setting) for name, setting in settings.items()}


def _sgd_momentum(optimizer: OptimizerConfig) -> float | None:
    optimizer = optimizer.inner or optimizer
    if not (optimizer.known_as or "").endswith(".SGD"):
        return None
    flag = f"{optimizer.flag}.momentum"
    momentum = typed(flag, optimizer.arguments.get("momentum") or 0.0, float)
    require(0 <= momentum < 1, f"--{flag} must be at least 0 and under 1, not {momentum}")
    return momentum


def _draw(answer: Answer, path: Path) -> None:
    from matplotlib.figure import Figure

    run = answer.run
    has_factor = any(point.effective for point in run.points)
    require(has_factor, "--plot has no factor to draw: it is 0, or depends on the gradients")
    # Beside it, the two rules that the paper compares, at the same d at the peak.
    others = [answer.matches[name].run for name in ("fixed", "decoupled")]
    runs = [run, *(other for other in others if other and other.rule != run.rule)]
    figure = Figure(figsize=(6.4, 4), layout="constrained")
    axes = figure.subplots()
    plot_effective(axes, {f"{one.rule.name}, λ = {number(one.weight_decay)}": one for one in runs})
    shape = "WSD" if run.schedule.shape == "wsd" else run.schedule.shape.capitalize()
    axes.set_title(f"{shape} schedule, peak lr {number(run.lr)}")
    axes.grid(alpha=0.3)
    save_figure(figure, path)
