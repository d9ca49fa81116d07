"""`wdd.audit`: which parameters an optimizer will decay, and how hard, before any training."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from wdd.decay.wording import count, number
from wdd.errors import require
from wdd.monitor import findings
from wdd.monitor.decay import describe
from wdd.monitor.layers import parameter_names
from wdd.monitor.reading import Decay, DecayReader
from wdd.monitor.wrappers import group_names, require_visible_weights, unwrap

Row = dict[str, Any]

_ADVICE = {
    "missing": "In the model and trainable, but not in the optimizer, so never updated",
    "not in the model": "In the optimizer but not in the model, as when a layer is replaced afterwards",
    "listed twice": "Listed twice, so updated and decayed twice at each step",
    "decayed bias": "Decayed biases, which most recipes exempt (wdd.decay_groups does)",
    "decayed norm weight": "Decayed norm weights, which most recipes exempt (wdd.decay_groups does)",
    "lost to rounding": "Decay lost to rounding or distorted by it (wdd's optimizers avoid that)",
    "ignored": "weight_decay is set, but the optimizer does not apply it in its first steps",
    "wrong sign": "The decay grows the weights",
}
_COLUMNS = (
    "status",
    "group",
    "rule",
    "weight_decay",
    "shrink at peak lr",
    "timescale",
    "weights",
    "parameters",
)


class Audit:
    """What `wdd.audit` returns. Print it for the table.

    Attributes:
        rows: For each parameter, its `name`, `shape`, `dtype`, `elements`, `group`, `status` (decayed,
            exempt, frozen, missing or unknown), `rule`, `weight_decay`, `per_step` (the share of a weight
            that one step removes at the peak lr), `timescale_steps` (1 / `per_step`) and `notes`. What does
            not apply, or is not known, is None.
    """

    def __init__(self, rows: list[Row]) -> None:
        self.rows = rows

    def __repr__(self) -> str:
        alike: dict[tuple[str, ...], list[Row]] = defaultdict(list)
        for row in self.rows:
            timescale = row["timescale_steps"] and count(round(row["timescale_steps"]), "step")
            status = "not in model" if _is_stray(row) else row["status"]
            cells = status, row["rule"], row["weight_decay"], row["per_step"], timescale
            alike[tuple(map(_cell, cells))].append(row)
        table: list[tuple[str, ...]] = [_COLUMNS]
        for (status, *strength), rows in sorted(alike.items()):
            elements = f"{sum(row['elements'] for row in rows):,}"
            groups = _listed(_cell(row["group"]) for row in rows)
            table.append((status, groups, *strength, elements, _listed(map(_name, rows))))
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        lines = ["  ".join(map(str.ljust, cells, widths)).rstrip() for cells in table]
        noted = {
            advice: [row for row in self.rows if note in row["notes"]] for note, advice in _ADVICE.items()
        }
        notes = [f"{advice}: {_listed(map(_name, rows))}." for advice, rows in noted.items() if rows]
        return "\n".join(lines + (["", *notes] if notes else []))


def audit(optimizer: Optimizer, model: nn.Module) -> Audit:
    """Which parameters are decayed, by what rule and how strongly. It takes no step and changes nothing.

    >>> import torch
    >>> layer = nn.Linear(8, 2)
    >>> print(audit(torch.optim.AdamW(layer.parameters(), lr=1e-3, weight_decay=0.1), layer))
    status   group   rule       weight_decay  shrink at peak lr  timescale     weights  parameters
    decayed  group0  decoupled  0.1           1e-4               10,000 steps  18       weight, bias
    <BLANKLINE>
    Decayed biases, which most recipes exempt (wdd.decay_groups does): bias.
    """
    optimizer = unwrap(optimizer)
    require(isinstance(model, nn.Module), f"model must be a torch module, not {type(model).__name__}")
    require_visible_weights(optimizer)
    groups, reader, in_model = optimizer.param_groups, DecayReader(optimizer), set(model.parameters())
    places = {param: index for index, group in enumerate(groups) for param in group["params"]}
    listings = Counter(param for group in groups for param in group["params"])
    norms = {p for module in model.modules() if _is_norm(module) for p in module.parameters(recurse=False)}
    labels = group_names([optimizer])
    loses: dict[Any, bool] = {}
    subjects = [describe(optimizer, index, "", loses) for index in range(len(groups))]
    rows = []
    for param, name in parameter_names(model, optimizer).items():
        row: Row = {
            "name": name,
            "shape": tuple(param.shape),
            "dtype": param.dtype,
            "elements": param.numel(),
        }
        row |= dict.fromkeys(("group", "status", "rule", "weight_decay", "per_step", "timescale_steps"))
        notes = ["not in the model"] * (param not in in_model) + ["listed twice"] * (listings[param] > 1)
        if param in places:
            row["group"] = labels[0, places[param]]
        if not param.requires_grad:
            row["status"] = "frozen"
        elif param not in places:
            row["status"], notes = "missing", ["missing"]
        else:
            decay = reader.predict(places[param], param)
            row |= _strength(decay, listings[param])
            if decay.rule is None and "weight_decay" not in groups[places[param]]:
                row |= {"status": "unknown", "weight_decay": None}  # its λ may have another name
            notes += _faults(decay, param, subjects[places[param]])
            if row["status"] == "decayed" and _is_bias(name):
                notes.append("decayed bias")
            elif row["status"] == "decayed" and param in norms:
                notes.append("decayed norm weight")
        rows.append(row | {"notes": notes})
    return Audit(rows)


def _strength(decay: Decay, listings: int) -> Row:
    shrink, weight_decay = decay.per_step, decay.step.weight_decay
    if not shrink and (not weight_decay or (shrink == 0 and decay.step.lr)):
        rule = None if decay.rule else "undetermined"
        return {"status": "exempt", "rule": rule, "weight_decay": weight_decay, "per_step": shrink}
    if shrink and listings > 1:
        shrink = 1 - (1 - shrink) ** listings
    options = ["cautious"] * decay.cautious + ["toward init"] * decay.anchored
    return {
        "status": "decayed",
        "rule": ", ".join([decay.rule.name if decay.rule else "undetermined", *options]),
        "weight_decay": weight_decay,
        "per_step": shrink,
        "timescale_steps": 1 / shrink if shrink and shrink > 0 and not decay.cautious else None,
    }


def _faults(decay: Decay, param: Tensor, subject: findings.Subject) -> Iterator[str]:
    shrink = decay.per_step
    if shrink is None or not (decay.step.weight_decay and decay.step.lr):
        return
    if shrink <= 0:
        yield "wrong sign" if shrink else "ignored"
        return
    is_small = shrink < findings.smallest_faithful_decay(param.dtype)
    if is_small and subject.loses_small_decay(param.dtype, decay.step, shrink):
        yield "lost to rounding"


def _is_norm(module: nn.Module) -> bool:
    """By name, since libraries define norm layers of their own, such as LlamaRMSNorm."""
    return "Norm" in type(module).__name__ and "Parametrized" not in type(module).__name__


def _is_bias(name: str) -> bool:
    """As in `bias`, `bias_hh_l0` and `in_proj_bias`."""
    return "bias" in name.rpartition(".")[2].split("_")


def _is_stray(row: Row) -> bool:
    return "not in the model" in row["notes"]


def _name(row: Row) -> str:
    """A parameter outside the model has only a number for a name, so its shape helps to recognise it."""
    return f"{row['name']} {list(row['shape'])}" if _is_stray(row) else row["name"]


def _listed(cells: Iterable[str]) -> str:
    names = list(dict.fromkeys(cells))
    return ", ".join(names) if len(names) <= 3 else f"{names[0]}, {names[1]} and {len(names) - 2:,} more"


def _cell(value: str | float | None) -> str:
    if value is None or isinstance(value, str):
        return value or "–"
    return "−" * (value < 0) + number(abs(value))
