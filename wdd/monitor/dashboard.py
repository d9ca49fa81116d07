"""TensorBoard's custom-scalars layout and text tab, and tags as MLflow needs them."""

import re
from typing import Any

_CHARTS = {
    "Weight decay": {
        "Effective factor d/lr": ["decay/effective"],
        "Learning rate": ["lr"],
        "Share of the weights that decay alone keeps": ["decay/kept"],
        "Size of the decay over that of the update": ["decay/to_update"],
    },
    "Theorem 1 and norms": {
        "‖∇fₜ‖ against Theorem 1's bound": ["grad_norm/regularized", "theorem1/bound"],
        "Loss gradient ‖∇ℓ‖": ["grad_norm/loss"],
        "Weights ‖θ‖": ["weight_norm/total"],
    },
}
# The user logs these, under names of their own.
_RESULTS = {
    "Loss": ["Multiline", [r"^(?!.*(grad_norm|layers)/).*loss"]],
    "Error or accuracy": ["Multiline", [r"^(?!.*layers/).*(error|(?<![a-z])acc(uracy)?(?![a-z]))"]],
}
_NAMED = re.compile(
    r"(lr|decay/(?:per_step|effective|kept|to_update|timescale_\w+)|grad_norm/(?:loss|regularized)"
    r"|weight_norm/total|theorem1/bound)/(?!decay/|grad_norm/|weight_norm/|theorem1/)(.+)"
)


def write_layout(writers: list[Any], prefixes: list[str]) -> None:
    """Lay out the tags of monitors with these prefixes. TensorBoard reads one layout a run, and shows equal
    charts of different runs once."""
    # A Lightning logger joins its own prefix with a hyphen, and Hugging Face's Trainer puts train/ first.
    start = f"^(.+-|train/)?({'|'.join(sorted({re.escape(prefix) for prefix in prefixes}))})"
    layout = {
        category: {title: ["Multiline", [f"{start}{tag}$" for tag in tags]] for title, tags in charts.items()}
        for category, charts in _CHARTS.items()
    }
    for writer in writers:
        writer.add_custom_scalars(layout | {"Loss and error": _RESULTS})


def write_text(writers: list[Any], tag: str, text: str, step: int) -> None:
    """Keep `text` in the text tab, which would otherwise read it as Markdown."""
    escaped = re.sub(r"[<>&*`\[\]\\]|\b_|_\b", lambda match: f"&#{ord(match[0])};", text)
    for writer in writers:
        writer.add_text(tag, escaped, step)


def is_writer(candidate: Any) -> bool:
    """Whether this is a `SummaryWriter`, of torch or of tensorboardX."""
    return hasattr(type(candidate), "add_custom_scalars")


def for_mlflow(tags: dict[str, float]) -> dict[str, float]:
    """Join a group's or optimizer's name with a dot. MLflow's file store makes a file of each tag, so `lr`
    cannot exist beside `lr/decayed`.

    >>> for_mlflow({"decay/kept": 1.0, "decay/kept/head": 0.5})
    {'decay/kept': 1.0, 'decay/kept.head': 0.5}
    """
    return {tag if "layers/" in tag else _NAMED.sub(_dotted, tag): value for tag, value in tags.items()}


def _dotted(match: re.Match[str]) -> str:
    return f"{match[1]}.{match[2].replace('/', '.')}"
