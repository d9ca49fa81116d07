"""Show the paper's Theorem 1 on a small problem.

As the learning rate anneals, gradient descent converges under decoupled decay (the paper's Eq. 2),
which anneals with it, and cannot converge under fixed decay (Eq. 1), which stays at full strength.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from wdd.config.optimizer import OptimizerConfig
from wdd.config.parser import Parser
from wdd.decay.plot import figure_path, save_figure
from wdd.decay.rules import Rule, as_rule
from wdd.decay.schedules import Schedule
from wdd.decay.wording import count, line, number
from wdd.errors import require

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from torch import Tensor

Loss = Callable[["Tensor"], "Tensor"]

MOST_STEPS = 100_000
CONVERGED = 1e-6
_SAMPLES, _FEATURES = 200, 10
_PAPER_RULES = ("fixed", "decoupled")
_ROWS = 6


@dataclass(frozen=True)
class Trace:
    """Gradient descent on fₜ(θ) = ℓ(θ) + ½·Λₜ·‖θ‖². Each list has a value for every step, at the θ it reads.

    Attributes:
        effective: Λₜ, the effective decay factor: the share of the weights that the step removes, over lr.
        grad_norm: ‖∇fₜ(θ)‖.
        larger_norm: The larger of ‖∇fₜ(θ)‖ and ‖∇fₜ₋₁(θ)‖, which is what the theorem bounds.
        bound: ½·|Λₜ − Λₜ₋₁|·‖θ‖, and 0 at the first step.
        is_gradient_step: Whether the optimizer moved the weights to θ − lr·∇fₜ(θ), within rounding.
    """

    rule: Rule
    lr: list[float] = field(default_factory=list, repr=False)
    effective: list[float] = field(default_factory=list, repr=False)
    weight_norm: list[float] = field(default_factory=list, repr=False)
    grad_norm: list[float] = field(default_factory=list, repr=False)
    larger_norm: list[float] = field(default_factory=list, repr=False)
    bound: list[float] = field(default_factory=list, repr=False)
    is_gradient_step: list[bool] = field(default_factory=list, repr=False)

    @property
    def violations(self) -> int:
        """The steps that were not gradient steps on fₜ, as the theorem assumes them to be.

        The bound itself needs no check: it is the triangle inequality, and holds at any weights.
        """
        return self.is_gradient_step.count(False)

    @property
    def converged(self) -> bool:
        return self.grad_norm[-1] < CONVERGED


def descend(
    loss: Loss, start: "Tensor", *, decay: str | Rule, weight_decay: float, lrs: Sequence[float]
) -> Trace:
    """Take a full-batch step of `wdd.SGD` from `start` at each learning rate. The largest is the peak."""
    import torch

    from wdd.optim import SGD

    require(lrs and min(lrs) > 0, "Theorem 1 needs a learning rate above 0 at every step")
    theta, peak, trace = start.detach().clone().requires_grad_(), max(lrs), Trace(as_rule(decay))
    optimizer = SGD([theta], lr=peak, weight_decay=weight_decay, decay=trace.rule, total_steps=len(lrs))
    [group], rounding = optimizer.param_groups, 256 * torch.finfo(theta.dtype).eps
    for lr in lrs:
        group["lr"] = lr
        [gradient] = torch.autograd.grad(loss(theta), theta)
        factor = trace.rule.effective(optimizer.next_step(group))
        before = trace.effective[-1] if trace.effective else factor
        weights = theta.detach().clone()
        norms = [float((gradient + each * weights).norm()) for each in (factor, before)]
        require(math.isfinite(norms[0]), f"gradient descent diverged under {trace.rule.name}: lower lr or λ")
        trace.lr.append(lr)
        trace.effective.append(factor)
        trace.weight_norm.append(float(weights.norm()))
        trace.grad_norm.append(norms[0])
        trace.larger_norm.append(max(norms))
        trace.bound.append(abs(factor - before) * trace.weight_norm[-1] / 2)
        expected = weights - lr * (gradient + factor * weights)
        theta.grad = gradient
        optimizer.step()
        miss = float((theta.detach() - expected).norm())
        trace.is_gradient_step.append(miss <= rounding * float(weights.norm() + expected.norm()))
    return trace


def demonstrate(
    decays: Sequence[str | Rule] = _PAPER_RULES,
    *,
    lr: float = 0.5,
    weight_decay: float = 0.02,
    steps: int = 1000,
    schedule: Schedule | None = None,
    seed: int = 0,
) -> list[Trace]:
    """Fit one random logistic regression in float64 under each rule. `draw` makes the figure.

    >>> [(trace.rule.name, trace.converged, trace.violations) for trace in demonstrate()]
    [('fixed', False, 0), ('decoupled', True, 0)]

    Args:
        decays: The rules; by default `fixed` and `decoupled`, the paper's Eq. 1 and Eq. 2.
        lr: The peak learning rate.
        weight_decay: λ.
        steps: Steps of gradient descent. To the schedule, each is an epoch.
        schedule: By default a cosine.
        seed: Chooses the data and the first weights.
    """
    require(0 < lr < math.inf, f"lr must be finite and above 0, not {lr}")
    require(2 <= steps <= MOST_STEPS, f"steps must be from 2 to {MOST_STEPS:,}, not {steps:,}")
    lrs = [lr * (schedule or Schedule()).multiplier(step, 1, steps) for step in range(steps)]
    loss, start = _logistic_regression(seed)
    return [descend(loss, start, decay=decay, weight_decay=weight_decay, lrs=lrs) for decay in decays]


def _logistic_regression(seed: int) -> tuple[Loss, "Tensor"]:
    import torch

    generator = torch.Generator().manual_seed(seed % 2**64)
    inputs = torch.randn(_SAMPLES, _FEATURES, generator=generator, dtype=torch.float64)
    truth, start = torch.randn(2, _FEATURES, generator=generator, dtype=torch.float64) / 2
    labels = torch.bernoulli(torch.sigmoid(inputs @ truth), generator=generator)
    return lambda theta: torch.nn.functional.binary_cross_entropy_with_logits(inputs @ theta, labels), start


def draw(traces: Sequence[Trace]) -> "Figure":
    """A panel for each rule: the gradient norm by step, against the bound."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(1.5 + 4 * len(traces), 4), layout="constrained")
    panels = figure.subplots(1, len(traces), sharey=True, squeeze=False)[0]
    for axes, trace in zip(panels, traces, strict=True):
        steps = range(1, len(trace.lr) + 1)
        axes.plot(steps, trace.grad_norm, color="tab:blue", label=r"$\|\nabla f_t\|$")
        larger = r"$\max(\|\nabla f_t\|, \|\nabla f_{t-1}\|)$"
        axes.plot(steps, trace.larger_norm, color="tab:blue", alpha=0.25, linewidth=5, label=larger)
        bound = [value or math.nan for value in trace.bound]
        axes.plot(steps, bound, color="tab:red", linestyle="--", label="Theorem 1's bound")
        title = f"{trace.rule.name}: {trace.rule.equation}{'' if any(trace.bound) else ' (bound 0)'}"
        axes.set(xlabel="step", yscale="log", title=title)
        axes.grid(alpha=0.3)
    panels[0].set_ylabel("gradient norm")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False)
    return figure


def describe(trace: Trace) -> list[str]:
    """A few of the steps as a table, and the verdict."""
    columns: Mapping[str, Sequence[float]] = {
        "step": range(1, len(trace.lr) + 1),
        "lr": trace.lr,
        "factor Λ": trace.effective,
        "‖θ‖": trace.weight_norm,
        "‖∇f‖": trace.grad_norm,
        "bound": trace.bound,
    }
    shown = sorted({(len(trace.lr) - 1) * row // (_ROWS - 1) for row in range(_ROWS)})
    rows = [list(columns), *([number(values[step]) for values in columns.values()] for step in shown)]
    outcome = "converged" if trace.converged else "did not converge"
    steps = count(len(trace.lr), "step")
    check = f"FAILED: {trace.violations:,} of {steps} were not" if trace.violations else f"all {steps} were"
    bound = f"the bound at {number(trace.bound[-1])}" if any(trace.bound) else "the bound is 0 throughout"
    return [
        line("rule", f"{trace.rule.name}: {trace.rule.equation}"),
        *(line("", "".join(f"{cell:12}" for cell in row).rstrip()) for row in rows),
        line("check", f"{check} gradient steps on fₜ"),
        line("result", f"{outcome}: ‖∇f‖ ends at {number(trace.grad_norm[-1])}, and {bound}"),
    ]


def objection(fixed: Trace, decoupled: Trace) -> str | None:
    """Why these two runs do not show the theorem, or None if they do."""
    if fixed.violations or decoupled.violations:
        return "the optimizer did not descend fₜ"
    if not decoupled.converged:
        return "decoupled did not converge, so it may need more steps or another lr"
    return "fixed converged too, as it can where lr stops changing" if fixed.converged else None


def main(argv: list[str]) -> int:
    parser = Parser("theorem", __doc__, "wdd theorem --floor 0.1 --plot theorem.pdf")
    parser.usage = "wdd theorem [options]"
    defaults = demonstrate.__kwdefaults__ or {}
    parser.add_argument(
        "--decay", nargs="+", metavar="RULE", help="names or import paths (default: fixed decoupled)"
    )
    for name, text in {
        "lr": "the peak learning rate, from which a cosine falls",
        "weight_decay": "the strength of the decay, λ",
        "steps": "steps of gradient descent",
        "seed": "chooses the problem",
    }.items():
        default = defaults[name]
        parser.add_argument(
            f"--{name}", type=type(default), default=default, metavar="N", help=f"{text} (default: {default})"
        )
    parser.add_argument(
        "--floor", type=float, default=0.0, metavar="N", help="the last lr, as a share of the peak"
    )
    parser.add_argument(
        "--plot", default="theorem.png", metavar="FILE", help="the figure (default: theorem.png)"
    )
    options = vars(parser.parse_args(argv))

    path, floor = figure_path(options.pop("plot")), options.pop("floor")
    require(0 <= floor <= 1, f"--floor must be between 0 and 1, not {floor}")
    names = options.pop("decay") or _PAPER_RULES
    rules = [
        OptimizerConfig.read({"optimizer": "wdd.SGD", "optimizer.decay": name}).rule or name for name in names
    ]
    traces = demonstrate(rules, schedule=Schedule(floor=floor), **options)
    print(
        line("problem", f"logistic regression, {_SAMPLES} samples, {_FEATURES} weights, full-batch wdd.SGD")
    )
    for trace in traces:
        print("", *describe(trace), sep="\n")
    failed = any(trace.violations for trace in traces)
    by_name = {trace.rule.name: trace for trace in traces}
    if by_name.keys() >= set(_PAPER_RULES):
        reason = objection(*(by_name[name] for name in _PAPER_RULES))
        verdict = f"not shown: {reason}" if reason else "shown: decoupled converged, and fixed did not"
        print("", line("theorem", verdict), sep="\n")
        # Only the defaults must show it. Other settings may be too short, or anneal too little.
        failed |= bool(reason) and not floor and options.items() <= defaults.items()
    save_figure(draw(traces), path)
    print("", line("figure", str(path)), sep="\n")
    return int(failed)
