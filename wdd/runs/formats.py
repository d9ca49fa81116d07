"""The version of what wdd stores, and how earlier versions are read. The files themselves stay as they are."""

import csv
from pathlib import Path
from typing import Any

from wdd.errors import require

FORMAT = 2


def require_readable(format_version: object, path: Path) -> None:
    """Refuse a file that this release cannot be sure to understand."""
    require(isinstance(format_version, int), f"{path} was not written by wdd")
    require(
        format_version in range(1, FORMAT + 1),
        f"{path} has format {format_version}, from a newer wdd: upgrade wdd",
    )


def upgrade_result(result: dict[str, Any], metrics: Path) -> dict[str, Any]:
    if result["format"] > 1:
        return result
    last = _last_row(metrics) if result["status"] == "finished" else {}
    return result | {
        "final_test_metric": result["final_test_error"],
        "lowest_test_metric": result["lowest_test_error"],
        "final_test_loss": last.get("test/loss"),
        "decay_kept": last.get("decay/kept", result["decay_kept"]),
        "code": None,
    }


def upgrade_plan(plan: dict[str, Any]) -> dict[str, Any]:
    return plan


def _last_row(metrics: Path) -> dict[str, float]:
    try:
        with metrics.open(encoding="utf-8-sig", newline="") as file:
            *_, row = csv.DictReader(file)
        return {tag: float(value) for tag, value in row.items() if value}
    except (FileNotFoundError, ValueError):
        return {}
