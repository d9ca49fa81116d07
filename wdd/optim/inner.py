"""What `Decayed` needs to know of the optimizer that it wraps."""

import torch
from torch.optim import Optimizer

from wdd.errors import require
from wdd.optim.options import Group
from wdd.optim.twin import Twin, silenced

_OWN_DECAY = ("weight_decay", "lambd")  # ASGD's is `lambd`
# The update of these depends on the gradients alone, so the weights can be shrunk before it, with no copy.
_IGNORE_THE_WEIGHTS = {
    "torch": ("Adadelta", "Adagrad", "Adam", "Adamax", "AdamW", "Muon", "NAdam", "RAdam", "RMSprop", "SGD"),
    "timm": ("Lion", "Muon"),
    "pytorch_optimizer": ("Lion",),
    "wdd": ("Adam", "SGD"),
}
# With these settings, these optimizers multiply θ by 1 − lr·weight_decay in a pass that they make anyway.
_SHRINK_FOR_FREE = {
    "torch.optim.adam.Adam": {"decoupled_weight_decay": True},
    "torch.optim.adamw.AdamW": {"decoupled_weight_decay": True},
    "timm.optim.lion.Lion": {"corrected_weight_decay": False},
}
_TRIAL_STEPS = 12  # two of Lookahead's cycles


def ignores_the_weights(optimizer: Optimizer) -> bool:
    """Whether its update is known not to read θ. That of Adafactor, LAMB or LBFGS does."""
    kind = type(optimizer)
    return kind.__name__ in _IGNORE_THE_WEIGHTS.get(kind.__module__.partition(".")[0], ())


def settings_that_shrink(optimizer: Optimizer, group: Group) -> Group | None:
    """The settings, if any are known, under which its own step removes lr·weight_decay·θ."""
    kind = type(optimizer)
    settings = _SHRINK_FOR_FREE.get(f"{kind.__module__}.{kind.__name__}")
    return settings if settings and settings.keys() <= group.keys() else None


def require_wrappable(optimizer: Optimizer, group: Group) -> None:
    """Refuse a group that has no learning rate for a rule to read, or that has a decay of its own."""
    require(group.get("lr") is not None, f"Decayed needs an lr, and {type(optimizer).__name__} has none")
    for key in _OWN_DECAY:
        require(
            not group.get(key),
            f"{type(optimizer).__name__} has {key} {group.get(key)}, so the weights would decay twice: "
            f"build it with {key}=0, and give λ to Decayed",
        )


def require_lasting_shrink(optimizer: Optimizer, group: Group) -> None:
    """Refuse an optimizer that would undo the decay, as MADGRAD, Lookahead and schedule-free ones do."""
    parts = getattr(optimizer, "optimizers", ())  # those of a `Combined`
    optimizer = next((part for part in parts if any(group is own for own in part.param_groups)), optimizer)
    is_known = ignores_the_weights(optimizer) or type(optimizer).__module__.startswith("torch.")
    require(
        is_known or not _undoes_a_shrink(optimizer, group),
        f"{type(optimizer).__name__} rebuilds the weights from its own state, which would undo much of "
        "Decayed's decay: use its own weight_decay, or decay l2",
    )


def _undoes_a_shrink(optimizer: Optimizer, group: Group) -> bool:
    """Step two small copies of the optimizer alike, and halve one's weight. See whether the gap closes."""
    ends = []
    try:
        shape = (4, 8, 2, 2, 2)[: max(param.ndim for param in group["params"])]
        with silenced():
            for factor in (1.0, 0.5):
                torch.default_generator.manual_seed(0)
                twin = Twin(optimizer, group, torch.randn(shape), lr=1e-3, weight_decay=0.0)
                getattr(twin.optimizer, "train", lambda: None)()  # schedule-free optimizers need this call
                start = twin.step(torch.randn(shape))
                twin.weight.data.mul_(factor)
                ends.append([twin.step(torch.randn(shape)) for _ in range(_TRIAL_STEPS)][-1])
    except Exception:  # another library's code, on a weight that it did not expect: nothing is known
        return False
    return bool((ends[0] - ends[1]).norm() < 0.9 * (start / 2).norm())
