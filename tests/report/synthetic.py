"""Run folders with planted results, written by the real writers."""

import math
from itertools import count

from wdd.decay.rules import RULES, Step
from wdd.runs.folder import PlannedRun, Result, RunFolder, write_plan
from wdd.runs.identity import identity

NAMES = {"l2": "adam", "decoupled": "adamw", "fixed": "adamw_fwd"}
STEPS = 9800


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


def write_run(path, flags, error, *, name=None, epochs=3, **fields):
    """A run that ends at `error`, or diverges halfway if that is None."""
    decay = flags.get("optimizer.decay")
    rule, lr = RULES.get(decay), flags["optimizer.lr"]
    multipliers = [(1 + math.cos(math.pi * epoch / epochs)) / 2 for epoch in range(epochs)]
    steps = [Step(flags["optimizer.weight_decay"], lr, lr * s, 1.0) for s in multipliers]
    kept = None
    if rule and rule.has_closed_form:
        kept = math.prod((1 - rule.per_step(step)) ** (STEPS / epochs) for step in steps)
    rows = [
        {"epoch": epoch, "step": epoch, "test/error": (error or 0.5) + 0.3 * (1 - (epoch + 1) / epochs) ** 4}
        | ({"lr": step.lr, "decay/effective": rule.effective(step)} if rule else {})
        for epoch, step in enumerate(steps)
    ]
    path.mkdir(parents=True)
    folder = RunFolder(path)
    folder.write_metrics(rows[: epochs // 2] if error is None else rows)
    result = {
        "status": "diverged" if error is None else "finished",
        "name": name or NAMES.get(decay, decay or "run"),
        "identity": identity(flags, {}, fields.get("data_fingerprint", "f00d")),
        "final_test_error": error,
        "lowest_test_error": error,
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
    """A sweep of (flags, error) pairs. An error of "pending" is planned and not run."""
    path.mkdir(parents=True, exist_ok=True)
    free = (name for number in count() if not (path / (name := f"run{number:04}")).exists())
    plan = []
    for (flags, error), folder in zip(runs, free, strict=False):
        decay = flags.get("optimizer.decay")
        plan.append(PlannedRun(folder, fields.get("name") or NAMES.get(decay, decay or "run"), flags))
        if error != "pending":
            write_run(path / folder, flags, error, **fields)
    write_plan(path, "32-true", plan)
    return path
