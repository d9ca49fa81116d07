"""One start of `fit` or `test`: the run's config, and the flags that say where it goes on from."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from wdd.config.arguments import Layer, naming_files, stack_layers
from wdd.config.flags import Flags
from wdd.config.run import RunConfig
from wdd.errors import require
from wdd.runs.folder import RunFolder
from wdd.training.cli import complete_config
from wdd.training.devices import launcher
from wdd.training.resume.checkpoint_io import read_checkpoint
from wdd.training.resume.trust import is_inert

_PLACEMENT = ("trainer.accelerator", "trainer.devices", "trainer.num_nodes", "trainer.strategy")
_NEEDED_TO_TEST = ("name", "task", "model", "data", "trainer.precision")


@dataclass(frozen=True)
class Launch:
    """`harmless_edits` are the files whose edits since the run began change no result, says the user."""

    config: RunConfig
    run_dir: Path | None = None
    checkpoint: Path | None = None
    harmless_edits: tuple[str, ...] = ()


def read_launch(layers: Sequence[Layer], training: bool = True, needs_optimizer: bool = True) -> Launch:
    """The launch that some configs and flags describe. A checkpoint's own settings go underneath them."""
    with naming_files(layers):
        stack_layers(layers)  # which refuses a path that could not be opened, among others
    layers = [Layer({"name": next((layer.name for layer in layers if layer.name), "run")}), *layers]
    run_dir, checkpoint = _take_path(layers, "run_dir"), _take_path(layers, "ckpt_path")
    harmless_edits = _take_harmless_edits(layers)
    require(not (run_dir and checkpoint), "--run_dir resumes by itself: give it or --ckpt_path, not both")
    if run_dir and (not training or not any("optimizer" in layer.flags for layer in layers)):
        checkpoint = RunFolder(run_dir).checkpoint
    require(
        training or checkpoint, "--ckpt_path is needed: without one there are no trained weights to score"
    )
    if checkpoint:
        given = {flag: value for layer in layers[1:] for flag, value in layer.flags.items()}
        layers[0] = _stored_layer(checkpoint, given, training)
    return Launch(complete_config(layers, training and needs_optimizer), run_dir, checkpoint, harmless_edits)


def _take_harmless_edits(layers: list[Layer]) -> tuple[str, ...]:
    values = _take(layers, "harmless_edit")
    return tuple(str(name) for value in values for name in (value if isinstance(value, list) else [value]))


def _take(layers: list[Layer], flag: str) -> list[Any]:
    """Remove a flag that belongs to this launch, not to the run's config, and return its values."""
    return [layer.flags.pop(flag) for layer in layers if flag in layer.flags]


def _take_path(layers: list[Layer], flag: str) -> Path | None:
    path = [None, *_take(layers, flag)][-1]
    # An unset shell variable must not start the run over.
    require(path != "", f"--{flag} is empty: give it a path, or leave it out")
    return None if path is None else Path(str(path)).expanduser()


def _stored_layer(checkpoint: Path, given: Flags, training: bool) -> Layer:
    """The settings in a checkpoint, which the user's own go on top of."""
    stored = read_checkpoint(checkpoint)["wdd"]["flags"]
    if not training:
        stored = {flag: value for flag, value in stored.items() if str(flag).startswith(_NEEDED_TO_TEST)}
    if launcher():
        stored = {flag: value for flag, value in stored.items() if flag not in _PLACEMENT}
    if "optimizer" in given:  # the first command over again, which must not append its callbacks twice
        stored = {flag: value for flag, value in stored.items() if f"{flag}+" not in given}
    for flag, value in stored.items():
        require(
            is_inert(flag, value) or any(key == flag or key.startswith(f"{flag}.") for key in given),
            f"{checkpoint} sets --{flag} to {value!r:.200}, which could run any code.\n"
            "If you trust the run, add --config with its config.yaml.",
        )
    return Layer({flag: value for flag, value in stored.items() if is_inert(flag, value)}, str(checkpoint))
