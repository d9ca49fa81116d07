"""A command line of stacked configs and dotted flags, read into layers that know where they came from."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from wdd.config.files import find_file, parse_yaml, read_yaml
from wdd.config.flags import Flags, flatten
from wdd.errors import InputError, require

SECTIONS = ("optimizer", "schedule", "model", "data", "trainer")
# These are paths and names, whatever they look like.
TEXT_FLAGS = ("name", "ckpt_path", "run_dir", "data.source", "data.cache_dir", "trainer.default_root_dir")


@dataclass(frozen=True)
class Layer:
    """The flags of one config file, named by `origin`, or one flag of the command line."""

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
    return flatten({key: value for key, value in config.items() if value is not None or key not in SECTIONS})


def read_layers(argv: list[str]) -> list[Layer]:
    """One layer for each `--config FILE` and each `--flag value`, in order."""
    layers = []
    for flag, text in flag_pairs(argv):
        if flag != "config":
            value = text if flag in TEXT_FLAGS and text != "null" else parse_yaml(text, f"--{flag}")
            layers.append(Layer(flatten({flag: value})))
        elif text.lstrip().startswith("{"):
            layers.append(Layer(config_flags(parse_yaml(text, "--config"))))
        else:
            layers.append(config_layer(text))
    return layers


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
