"""A command line of stacked configs and dotted flags, read into layers that know where they came from."""

import math
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from wdd.config.files import as_text, find_file, parse_yaml, read_yaml
from wdd.config.flags import Flags, flatten, stack
from wdd.config.run import SECTIONS
from wdd.errors import InputError, require

# Paths and names, which stay text even if they look like numbers.
TEXT_FLAGS = (
    "name",
    "ckpt_path",
    "run_dir",
    "harmless_edit",
    "data.source",
    "data.cache_dir",
    "trainer.default_root_dir",
)
# LightningCLI writes these into every config, and with no value they set nothing.
_MAY_BE_EMPTY = (*SECTIONS, "lr_scheduler", "weights_only", "name")


@dataclass(frozen=True)
class Layer:
    """The flags of one config file, or one flag of the command line. Later layers win over earlier ones.

    Attributes:
        origin: The file, for messages. It is empty for a flag.
        name: The file's name without its suffix, which is a run's default name.
    """

    flags: Flags
    origin: str = ""
    name: str = ""


def config_layer(name: str, beside: Path = Path()) -> Layer:
    """The layer of a config file, which `find_file` looks for."""
    path = find_file(name, beside=beside)
    config = read_yaml(path)
    try:
        return Layer(config_flags(config), origin=name, name=path.stem)
    except InputError as error:
        raise InputError(f"{name}: {error}") from None


def config_flags(config: dict[str, Any]) -> Flags:
    """A config's flags. A section with nothing in it sets nothing."""
    return flatten(
        {key: value for key, value in config.items() if value is not None or key not in _MAY_BE_EMPTY}
    )


def read_layers(argv: list[str]) -> list[Layer]:
    """One layer for each `--config FILE` and each `--flag value`, in order."""
    layers = []
    for flag, text in flag_pairs(argv):
        if flag != "config":
            # YAML would take a pattern such as *.bias for a reference.
            is_text = flag in TEXT_FLAGS or (flag.endswith(".match") and not text.startswith("["))
            value = text if is_text and text != "null" else parse_yaml(text, f"--{flag}")
            layers.append(Layer(flatten({flag: value})))
        elif text.lstrip().startswith("{"):
            layers.append(Layer(config_flags(parse_yaml(text, "--config"))))
        else:
            layers.append(config_layer(text))
    return layers


def python_layers(configs: Any, flags: Mapping[str, Any]) -> list[Layer]:
    """The layers of `wdd.fit`'s arguments: paths or mappings, then flags. Classes stand for their paths."""
    listed = configs if isinstance(configs, list | tuple) else [configs]
    return [
        Layer(config_flags(_written(each))) if isinstance(each, Mapping) else config_layer(str(each))
        for each in (*listed, flags)
    ]


def _written(value: Any) -> Any:
    """A Python value as a config file would hold it."""
    if isinstance(value, Mapping):
        return {str(key): _written(part) for key, part in value.items()}
    if isinstance(value, list | tuple):
        return [_written(element) for element in value]
    if hasattr(value, "__qualname__"):
        return _shortest_path(value)
    plain = str(value) if isinstance(value, Path) else value.tolist() if hasattr(value, "tolist") else value
    require(
        isinstance(plain, str | int | float | list | None),
        f"a config holds numbers, text and the import paths of classes, not {value!r:.80}",
    )
    return plain


def _shortest_path(named: Any) -> str:
    """The path that a config would give: wdd.resnet18, and not wdd.models.resnet.resnet18."""
    parts, name = named.__module__.split("."), named.__qualname__
    homes = (".".join(parts[:count]) for count in range(1, len(parts)))
    home = next((home for home in homes if getattr(sys.modules[home], name, None) is named), named.__module__)
    return f"{home}.{name}"


def stack_layers(layers: Sequence[Layer]) -> Flags:
    """The flags that are left once later layers have won."""
    flags = stack(layer.flags for layer in layers)
    for layer in layers:
        for flag, value in layer.flags.items():
            _require_usable(flag, value)
            require(
                layer.origin or flag in flags or flag.rstrip(".0123456789") in flags,
                f"--{flag} comes before another class is chosen, and would be lost: give it afterwards",
            )
    return flags


def _require_usable(flag: str, value: Any) -> None:
    """Refuse the values that no setting can take, also inside a list or a mapping."""
    if isinstance(value, list | tuple | dict):
        for element in value.values() if isinstance(value, dict) else value:
            _require_usable(flag, element)
    elif isinstance(value, float) and not math.isfinite(value):
        raise InputError(f"--{flag} must be a finite number, not {as_text(value)}")
    elif isinstance(value, str) and "\0" in value:
        raise InputError(f"--{flag} has a NUL character in it: {value!r}")


@contextmanager
def naming_files(layers: Sequence[Layer]) -> Iterator[None]:
    """A refusal starts with its flag. Put the name of the file that set the flag in front."""
    try:
        yield
    except InputError as error:
        flag = str(error).removeprefix("--").partition(" ")[0].rstrip(":")
        setters = [layer for layer in layers if any(f"{key}.".startswith(f"{flag}.") for key in layer.flags)]
        if setters and setters[-1].origin:
            raise InputError(f"{setters[-1].origin}: {error}") from None
        raise


def flag_pairs(argv: list[str]) -> Iterator[tuple[str, str]]:
    """Each `--flag value` or `--flag=value`."""
    words = iter(argv)
    for word in words:
        word = "--config" if word == "-c" else word
        require(
            word.startswith("--"), f"unexpected {word!r}: settings are given as --config FILE or --flag value"
        )
        flag, equals, text = word[2:].partition("=")
        if not equals:
            text = next(words, "--")
            require(not text.startswith("--"), f"--{flag} needs a value")
        yield flag, text
