"""The decay options of a parameter group: their checks, the peak learning rate, and saving them."""

import math
from typing import Any

from torch import Tensor

from wdd.decay.rules import RULES, Step, as_rule, checked_per_step, require_valid_options
from wdd.errors import require

Group = dict[str, Any]

OPTIONS = ("weight_decay", "decay", "peak_lr", "total_steps", "cautious_decay", "decay_toward")
# Each group also records its lr at construction, and the steps taken.
KEYS = (*OPTIONS, "first_lr", "step_index")


def decay_options(*values: Any) -> Group:
    """An optimizer's decay arguments, given in the order of `OPTIONS`, by name."""
    return dict(zip(OPTIONS, values, strict=True))


def peak_lr(group: Group) -> float:
    """α: the user's `peak_lr`, or else the peak that a scheduler has recorded, or else lr at construction."""
    if group["peak_lr"] is not None:
        return float(group["peak_lr"])
    recorded = (group[key] for key in ("max_lr", "initial_lr", "first_lr") if group.get(key) is not None)
    return float(next(recorded)) * layer_scale(group)


def layer_scale(group: Group) -> float:
    """timm's schedulers, and MAE's, multiply a group's lr by its `lr_scale` when they set it.

    Other code may store that key and never apply it. lr is then above the peak that is assumed here, so the
    step is refused and no wrong decay is applied.
    """
    return min(1.0, group.get("lr_scale", 1.0))


def require_range(name: str, value: Any, below: float = math.inf) -> None:
    """Refuse anything but a number from 0 up to, and not including, `below`."""
    limit = "finite" if below == math.inf else f"under {below:g}"
    is_number = isinstance(value, Tensor) or hasattr(value, "__float__")
    require(is_number and 0 <= value < below, f"{name} must be at least 0 and {limit}, not {value!r}")


def check_options(group: Group) -> None:
    """Refuse options that are out of range, or that do not go together."""
    require_range("lr", group["lr"])
    require_range("weight_decay", group["weight_decay"])
    peak, total = group["peak_lr"], group["total_steps"]
    if peak is not None:
        require_range("peak_lr", peak)
    if total is not None:
        require_range("total_steps", total)
        require(total >= 1 and total % 1 == 0, f"total_steps must be a whole number above 0, not {total!r}")
    rule = as_rule(group["decay"])
    require_valid_options(rule, group["cautious_decay"], group["decay_toward"])
    if not rule.needs_second_moment:
        checked_per_step(rule, Step.at_peak(float(group["weight_decay"]), float(peak or group["lr"])))


def require_no_second_moment(group: Group) -> None:
    rule = as_rule(group["decay"])
    require(not rule.needs_second_moment, f"decay {rule.name} needs Adam's second moment: use wdd.Adam")


def saved_group(packed: Group) -> Group:
    """A group for a `state_dict`. A rule is code, so only its signature is saved."""
    return packed | {"decay": as_rule(packed["decay"]).signature}


def loaded_group(own: Group, saved: Group, steps_taken: int) -> Group:
    """The group after loading `saved`, which comes from one of wdd's optimizers or from torch's.

    `steps_taken` is used where `saved` does not count its steps.
    """
    rule = as_rule(own["decay"])
    if "decay" not in saved:  # torch's λ is on another scale, unless torch's rule is this group's
        theirs = "decoupled" if saved.get("decoupled_weight_decay") else "l2"
        saved = saved | {"decay": rule.signature, "first_lr": own["first_lr"]}
        if rule.name != theirs or "weight_decay" not in saved:
            saved["weight_decay"] = own["weight_decay"]
    elif "first_lr" not in saved:
        saved = _from_format_1(saved)
    group = own | {"step_index": steps_taken} | saved
    group |= {key: own[key] for key in ("peak_lr", "total_steps") if group[key] is None}
    if not (saved["decay"] in RULES and rule in RULES.values()):
        require(
            saved["decay"] in (rule.signature, rule.name),  # format 1 has the name alone
            f"the state was saved with the rule {saved['decay']}, not {rule.signature}",
        )
        group["decay"] = own["decay"]
    return group


def _from_format_1(saved: Group) -> Group:
    """Release 0.1 saved the lr at construction as `peak_lr`. That is `first_lr` now.

    It also stays the peak where a scheduler started below it, so that the run goes on as it did.
    """
    first = saved["peak_lr"]
    is_peak = "max_lr" not in saved and saved.get("initial_lr", first) < first
    return saved | {"first_lr": first, "peak_lr": first if is_peak else None}
