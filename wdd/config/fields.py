"""How a dataclass of settings is read from dotted flags, and written back to them.

A field is part of a run's identity unless its metadata says `identity: False`.
"""

import difflib
import inspect
import re
from argparse import ArgumentError
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import MISSING, Field, field, fields
from enum import Enum
from functools import cache
from pathlib import PurePath
from typing import Any, NamedTuple, TypeVar, get_args, get_type_hints

from wdd.config.files import as_text
from wdd.config.flags import Flags, flatten, nested
from wdd.errors import InputError, require

Settings = TypeVar("Settings")


class Entry(NamedTuple):
    """One flag of a config."""

    flag: str
    value: Any
    default: Any
    in_identity: bool


def setting(default: Any, *, identity: bool = True, least: float | None = None, refused: str = "") -> Any:
    """A dataclass field, with what reading and recording it need to know.

    Args:
        identity: Whether it can change the weights that a run ends with.
        least: Its lowest value.
        refused: If not empty, any value but the default is refused, for this reason.
    """
    return field(default=default, metadata={"identity": identity, "least": least, "refused": refused})


def read_section(cls: type[Settings], flags: Flags, name: str) -> Settings:
    """The dataclass that the flags under `name` describe."""
    return cls(**read_fields(cls, nested(flags, name), f"{name}."))


def read_fields(cls: type, given: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """The given values, each checked against its field and converted to the field's type."""
    known, values = _fields(cls), {}
    for name, written in given.items():
        flag = prefix + name
        if name not in known:
            raise not_a_setting(flag, (prefix + other for other in known))
        spec, hint = known[name]
        require_value(flag, written, spec.default)
        value = values[name] = typed(flag, written, hint)
        if value is None or (value == spec.default and spec.metadata.get("refused")):
            continue
        require(
            not spec.metadata.get("refused"), f"--{flag} is not supported: {spec.metadata.get('refused')}"
        )
        least = spec.metadata.get("least")
        require(least is None or value >= least, f"--{flag} must be at least {least}, not {value}")
    for name, (spec, _) in known.items():
        require(name in values or _default(spec) is not MISSING, f"--{prefix}{name} is needed")
    return values


def require_value(flag: str, value: Any, default: Any) -> None:
    """Refuse an empty value, such as a bare `weight_decay:`, unless the setting can be None."""
    if value is None and default not in (None, MISSING):
        raise InputError(f"--{flag} is empty: give it a value, or leave it out for {default}")


def typed(flag: str, value: Any, hint: Any) -> Any:
    """`value` as the type `hint`. As on a command line, a number in quotes is that number."""
    options = (hint, *get_args(hint))
    is_plainly_right = type(value) in options or (isinstance(value, str) and value in options)
    if is_plainly_right or value is None or hint is Any or (isinstance(value, dict) and "dict" in str(hint)):
        return value
    if type(value) is int and float in options:
        return float(value)
    try:
        return parse(hint, f"--value={as_text(value)}")
    except ArgumentError:
        raise wrong_type(flag, value, hint) from None


@cache
def parse(hint: Any, *words: str) -> Any:
    """What jsonargparse makes of a `--value` of this type. A sweep asks the same question many times."""
    from jsonargparse import ArgumentParser  # slow to import, and `wdd explain` seldom needs it

    parser = ArgumentParser(exit_on_error=False, allow_abbrev=False)
    parser.add_argument("--value", type=hint)
    return parser.parse_args(list(words)).value


def wrong_type(flag: str, value: Any, hint: Any) -> InputError:
    expected = re.sub(r"^Literal\[(.*)\]$", r"one of \1", inspect.formatannotation(hint))
    advice = " (write decimals with a point)" if re.fullmatch(r"\d+,\d+", str(value)) else ""
    return InputError(f"--{flag} cannot be {as_text(value)!r}: expected {expected}{advice}")


def not_a_setting(flag: str, known: Iterable[str], likely: Sequence[str] = ()) -> InputError:
    close = likely or difflib.get_close_matches(flag, list(known), n=1, cutoff=0.8)
    advice = f". Did you mean --{close[0]}?" if close else " (`wdd fit --help all` lists them)"
    return InputError(f"--{flag} is not a setting{advice}")


def entries_of(settings: Any, prefix: str, only: Iterable[str] | None = None) -> Iterator[Entry]:
    """The flags of a dataclass of settings, or `only` those of some fields."""
    known = _fields(settings.__class__)
    for name in known if only is None else only:
        spec, value = known[name][0], getattr(settings, name)
        in_identity = spec.metadata.get("identity", True)
        if isinstance(value, dict):
            yield from (Entry(*pair, MISSING, in_identity) for pair in flatten(value, prefix + name).items())
        else:
            yield Entry(prefix + name, plain(value), plain(_default(spec)), in_identity)


def plain(value: Any) -> Any:
    """`value` as a file holds it."""
    if isinstance(value, tuple | list):
        return [plain(element) for element in value]
    return str(value) if isinstance(value, PurePath) else value.name if isinstance(value, Enum) else value


def _default(spec: Field[Any]) -> Any:
    return spec.default if spec.default_factory is MISSING else spec.default_factory()


@cache
def _fields(cls: Any) -> dict[str, tuple[Field[Any], Any]]:
    hints = get_type_hints(cls)
    return {spec.name: (spec, hints[spec.name]) for spec in fields(cls) if spec.init}
