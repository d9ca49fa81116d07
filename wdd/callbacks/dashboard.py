"""TensorBoard's custom-scalars layout and text tab."""

import re
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.loggers import TensorBoardLogger

_CHARTS = {
    "Weight decay": {
        "Effective factor d/lr": ["decay/effective"],
        "Learning rate": ["lr"],
        "Share of the weights that decay alone keeps": ["decay/kept"],
    },
    "Theorem 1 and norms": {
        "‖∇fₜ‖ against Theorem 1's bound": ["grad_norm/regularized", "theorem1/bound"],
        "Loss gradient ‖∇ℓ‖": ["grad_norm/loss"],
        "Weights ‖θ‖": ["weight_norm/total"],
    },
}
# The LightningModule logs these, under names of its own.
_RESULTS = {
    "Loss": ["Multiline", [r"^(?!.*(grad_norm|layers)/).*loss"]],
    "Error or accuracy": ["Multiline", [r"^(?!.*layers/).*(error|(?<![a-z])acc(uracy)?(?![a-z]))"]],
}


def write_layout(trainer: Trainer, prefixes: list[str]) -> None:
    """Lay out the tags of monitors with these prefixes. TensorBoard reads one layout a run, and shows equal
    charts of different runs once."""
    # A logger with a prefix of its own joins it with a hyphen.
    start = f"^(.+-)?({'|'.join(sorted({re.escape(prefix) for prefix in prefixes}))})"
    layout = {
        category: {title: ["Multiline", [f"{start}{tag}$" for tag in tags]] for title, tags in charts.items()}
        for category, charts in _CHARTS.items()
    }
    for writer in _writers(trainer):
        writer.add_custom_scalars(layout | {"Loss and error": _RESULTS})


def write_text(trainer: Trainer, tag: str, text: str, step: int) -> None:
    """Keep `text` in the text tab, which would otherwise read it as Markdown."""
    escaped = re.sub(r"[<>&*`\[\]\\]|\b_|_\b", lambda match: f"&#{ord(match[0])};", text)
    for writer in _writers(trainer):
        writer.add_text(tag, escaped, step)


def _writers(trainer: Trainer) -> list[Any]:
    return [logger.experiment for logger in trainer.loggers if isinstance(logger, TensorBoardLogger)]
