"""Run folders with planted results, written by the real writers."""

import json
import math
import zlib
from itertools import count

from wdd.decay.rules import RULES, Step
from wdd.runs.folder import PlannedRun, Result, RunFolder, write_plan

NAMES = {"l2": "adam", "decoupled": "adamw", "fixed": "adamw_fwd"}
STEPS = 9800
TEXT = {"task": "text", "metric": "loss", "counts_steps": True, "data_source": "shakespeare"}


def settings(decay="decoupled", lr=1e-3, weight_decay=0.1, seed=0, **others):
    """A run's flags. In `others`, write `data__batch_size` for data.batch_size."""
    return {
        "seed_everything": seed,
        "optimizer": "wdd.Adam",
        "optimizer.lr": lr,
        "optimizer.betas": [0.9, 0.999],
        "optimizer.weight_decay": weight_decay,
        "optimizer.decay": decay,
        "schedule.shape": "cosine",
        "data.batch_size": 512,
        "data.train_size": None,
        "trainer.max_epochs": 100,
        "trainer.precision": "32-true",
    } | {flag.replace("__", "."): value for flag, value in others.items()}


def _name(flags):
    decay = flags.get("optimizer.decay")
    return NAMES.get(decay, decay or "run")


def write_run(path, flags, score, *, name=None, epochs=3, logged=None, **fields):
    """A run that ends at `score`, or diverges halfway if that is None. `logged` are further tags."""
    decay, metric = flags.get("optimizer.decay"), fields.get("metric", "error")
    rule, lr = RULES.get(decay), flags["optimizer.lr"]
    multipliers = [(1 + math.cos(math.pi * epoch / epochs)) / 2 for epoch in range(epochs)]
    steps = [Step(flags["optimizer.weight_decay"], lr, lr * s, 1.0) for s in multipliers]
    kept = None
    if rule and rule.has_closed_form:
        kept = math.prod((1 - rule.per_step(step)) ** (STEPS / epochs) for step in steps)
    rows = [
        {"epoch": epoch, "step": STEPS * (epoch + 1) // epochs - 1}
        | {f"test/{metric}": (score or 0.5) + 0.3 * (1 - (epoch + 1) / epochs) ** 4}
        | (logged or {})
        | ({"lr": step.lr, "decay/effective": rule.effective(step)} if rule else {})
        for epoch, step in enumerate(steps)
    ]
    path.mkdir(parents=True)
    folder = RunFolder(path)
    folder.write_metrics(rows[: epochs // 2] if score is None else rows)
    result = {
        "status": "diverged" if score is None else "finished",
        "name": name or _name(flags),
        "identity": f"{zlib.crc32(json.dumps(flags, sort_keys=True).encode()):x}",
        "final_test_metric": score,
        "lowest_test_metric": score,
        **({"final_test_error": score, "lowest_test_error": score} if metric == "error" else {}),
        "steps": STEPS,
        "steps_per_epoch": 98,
        "decay_kept": kept,
        "seconds": 1.0,
        "device": "cpu",
        "precision": "32-true",
        "data_source": "cifar10",
        "data_fingerprint": "f00d",
        "versions": {"wdd": "0.1.0"},
        "settings": flags,
    }
    folder.write_result(Result(**result | fields))


def write_sweep(path, runs, **fields):
    """A launch of runs, each (flags, score) or (flags, score, its own fields). "pending" is not yet run."""
    path.mkdir(parents=True, exist_ok=True)
    free = (name for number in count() if not (path / (name := f"run{number:04}")).exists())
    plan = []
    for (flags, score, *own), folder in zip(runs, free, strict=False):
        options = fields | dict(*own)
        plan.append(PlannedRun(folder, options.get("name") or _name(flags), flags))
        if score != "pending":
            write_run(path / folder, flags, score, **options)
    write_plan(path, "32-true", plan)
    return path


def arm(name, scores, fields=None, **flags):
    """The runs of one setting of a named arm, with a score for each seed."""
    return [
        (settings(seed=s, **flags), score, {"name": name} | (fields or {})) for s, score in enumerate(scores)
    ]
