"""Finding and reading YAML files."""

import re
import zipfile
from itertools import pairwise
from pathlib import Path
from typing import Any

import yaml

from wdd.errors import InputError, require

_PACKAGE = Path(__file__).parents[1]
# A wheel holds the configs inside the package, a clone beside it.
SHIPPED = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"


class _Loader(yaml.SafeLoader):
    """Safe YAML that refuses a repeated key, and reads numbers in decimal: 1e-3 and 010 too."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(
                        problem=f"the key {key.value!r} appears twice", problem_mark=key.start_mark
                    )
                seen.add(key.value)
        return super().construct_mapping(node, deep)

    def construct_sequence(self, node: yaml.SequenceNode, deep: bool = False) -> list[Any]:
        if pair := _decimal_comma(node):
            raise yaml.MarkedYAMLError(
                problem=f"{pair} would be read as two numbers: write decimals with a point, "
                "and put a space after each comma of a list",
                problem_mark=node.start_mark,
            )
        return super().construct_sequence(node, deep)

    def construct_decimal(self, node: yaml.ScalarNode) -> int | str:
        digits = node.value.replace("_", "")
        return int(digits) if re.fullmatch(r"[-+]?\d+", digits) else node.value


def _decimal_comma(node: yaml.SequenceNode) -> str | None:
    """A pair of elements that looks like one number, as in [0,01] or [0,1, 0,5]. [1,2,3] is a list."""
    pairs = list(pairwise(node.value))
    # Two elements "touch" if only a comma lies between them, with no space.
    touching = [right.start_mark.index == left.end_mark.index + 1 for left, right in pairs]
    spaces_elsewhere = not all(touching) and not any(map(all, pairwise(touching)))
    only_pairs = len(node.value) % 2 == 0 and all(touching[::2])
    for (left, right), touches in zip(pairs, touching, strict=True):
        text = f"{left.value},{right.value}"
        could_be_one = touches and re.fullmatch(r"[-+]?\d+,\d+([eE][-+]?\d+)?", text)
        looks_decimal = only_pairs or left.value == "0" or "e" in text.lower()
        if could_be_one and ((spaces_elsewhere and looks_decimal) or re.match(r"0\d", right.value)):
            return text
    return None


class _Dumper(yaml.SafeDumper):
    """Quotes text that `_Loader` would take for a number."""


for _side in (_Loader, _Dumper):
    _side.add_implicit_resolver(
        "tag:yaml.org,2002:float", re.compile(r"^[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"), list("-+.0123456789")
    )
_Dumper.add_representer(tuple, _Dumper.represent_list)
_Loader.add_constructor("tag:yaml.org,2002:int", _Loader.construct_decimal)
_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda loader, node: node.value)


def parse_yaml(text: str, origin: object) -> Any:
    """The value of some YAML text. A mistake is reported with `origin` and the line."""
    try:
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        cause = (
            "YAML does not allow tabs here: use spaces" if "'\\t'" in str(error.problem) else error.problem
        )
        raise InputError(f"{origin}{line}: {cause}") from None
    except yaml.reader.ReaderError as error:
        raise InputError(f"{origin}: {error.reason}; save it as UTF-8 text") from None


def dump_yaml(value: Any, **style: Any) -> str:
    """Text that `parse_yaml` reads back as `value`."""
    return yaml.dump(value, Dumper=_Dumper, sort_keys=False, allow_unicode=True, **style)


def as_text(value: Any) -> str:
    """`value` as it would be typed after a flag."""
    if isinstance(value, str):
        return value
    return dump_yaml(value, default_flow_style=True, width=2**20).removesuffix("...\n").strip()


def read_yaml(path: Path) -> dict[str, Any]:
    """The mapping in a YAML file."""
    try:
        content = parse_yaml(path.read_text(encoding="utf-8-sig"), path)
    except UnicodeDecodeError:
        require(not zipfile.is_zipfile(path), f"{path} is a checkpoint, not a config: give it as --ckpt_path")
        raise InputError(f"{path} is not UTF-8 text: save it as UTF-8") from None
    require(isinstance(content, dict), f"{path} must hold `key: value` lines")
    return content


def find_file(name: str, *, beside: Path = Path(), shipped: Path = SHIPPED) -> Path:
    """The file `name` relative to `beside` or, where there is none, the shipped file of that name."""
    for path in (beside / Path(name).expanduser(), shipped / name, shipped / f"{name}.yaml"):
        if path.exists() and not path.is_dir():
            return path
    names = ", ".join(sorted(path.name for path in shipped.glob("*.yaml")))
    raise InputError(f"{name}: no such file. Shipped with wdd: {names}")
