"""The LightningCLI that types, completes and instantiates a run's flags."""

import difflib
import json
import re
from argparse import ArgumentError
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from typing import Any, ClassVar, NamedTuple

from lightning.pytorch import Trainer
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI
from torch.optim import Optimizer

from wdd.config.files import dump_yaml
from wdd.data import DataSettings
from wdd.decay.schedules import Schedule
from wdd.errors import InputError
from wdd.training.network import ModelSettings


class Argument(NamedTuple):
    """A flag, its value, and the file that set it, if one did."""

    flag: str
    value: Any
    origin: str = ""

    @property
    def text(self) -> str:
        if isinstance(self.value, str):
            return self.value
        dumped = dump_yaml(self.value, default_flow_style=True, width=2**20)
        return dumped.removesuffix("...\n").strip()

    def refusal(self, cause: str) -> InputError:
        return InputError(f"{self.origin}{': ' if self.origin else ''}--{self.flag} {cause}")


class RunCLI(LightningCLI):
    """Parses one run. The trainer is built later, once the run has its folder and its data."""

    _shared_parser: ClassVar[LightningArgumentParser | None] = None

    def __init__(self, arguments: Sequence[Argument], actions: Sequence[str] = ()) -> None:
        self._arguments, self._actions = arguments, actions
        super().__init__(
            run=False,
            seed_everything_default=0,
            save_config_callback=None,
            auto_configure_optimizers=False,
            load_from_checkpoint_support=False,
            parser_kwargs={
                "prog": "wdd fit",
                "exit_on_error": False,
                "allow_abbrev": False,
                "dump_header": None,
            },
        )

    def setup_parser(self, *args: Any, **kwargs: Any) -> None:
        # Reading the signatures takes longer than parsing, and a sweep's worker parses many runs.
        if RunCLI._shared_parser is None:
            super().setup_parser(*args, **kwargs)
            RunCLI._shared_parser = self.parser
        self.parser = RunCLI._shared_parser

    def add_core_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.add_argument(
            "--name", type=str, default="run", help="The run's name: by default, the first config's."
        )
        parser.add_subclass_arguments(
            Optimizer, "optimizer", skip={"params"}, instantiate=False, fail_untyped=False
        )
        parser.add_class_arguments(Schedule, "schedule", instantiate=False)
        parser.add_class_arguments(ModelSettings, "model", instantiate=False)
        parser.add_class_arguments(DataSettings, "data", instantiate=False)
        parser.add_class_arguments(Trainer, "trainer", instantiate=False, fail_untyped=False)
        parser.add_argument(
            "--checkpoint_seconds",
            type=float | None,
            help="Time between checkpoints. By default, two minutes, or longer where saving is slow.",
        )

    def parse_arguments(self, parser: LightningArgumentParser, args: Any) -> None:
        words = [f"--{argument.flag}={argument.text}" for argument in self._arguments]
        try:
            self.config = parser.parse_args([*words, *self._actions])
        except ArgumentError as error:
            flag = re.match(r'Parser key "(.+?)"', str(error))
            whole = InputError(f"--{flag[1]}: {_cause(error)}" if flag else _cause(error))
            raise self._first_mistake(words) or whole from None

    def _first_mistake(self, words: list[str]) -> InputError | None:
        for count, argument in enumerate(self._arguments, start=1):
            try:
                self.parser.parse_args(words[:count])
            except ArgumentError as error:
                if re.search("is required|are required", str(error)):  # a later flag may give it
                    continue
                unknown = re.search("[Uu]nrecognized|not expected|not accept|No action", str(error))
                if unknown and "class_path" not in argument.text:
                    return argument.refusal(
                        f"is not a setting{self._suggestion(argument.flag, words[: count - 1])}"
                    )
                return argument.refusal(f"cannot be {argument.text!r}: {_cause(error)}")
        return None

    def _suggestion(self, flag: str, earlier: list[str]) -> str:
        known = []
        with suppress(ArgumentError):  # the earlier flags may leave a class short of an argument
            known = [key.replace(".init_args", "") for key in self.parser.parse_args(earlier).keys()]  # noqa: SIM118
        close = difflib.get_close_matches(flag, known, n=1, cutoff=0.8)
        return f". Did you mean --{close[0]}?" if close else " (`wdd fit --help all` lists them)"

    def _set_seed(self) -> None:
        """A run seeds itself when it starts, so that parsing leaves the random state alone."""

    def instantiate_classes(self) -> None:
        """Parsing builds nothing: see `trainer_arguments`."""

    def as_dict(self) -> dict[str, Any]:
        """Every setting, as primitives."""
        return json.loads(self.parser.dump(self.config, "json", skip_unset=False, skip_validation=True))

    def trainer_arguments(self) -> dict[str, Any]:
        """The `--trainer.*` values, with their callbacks, loggers and plugins built."""
        try:
            return dict(vars(self.parser.instantiate(self.config).trainer))
        except ValueError as error:
            raise InputError(f"--trainer: {_cause(error)}") from None


def show_help(argv: list[str]) -> None:
    """Print and exit if a flag asks for help: with every setting, or with one class's arguments."""
    for at, word in enumerate(argv):
        flag, _, attached = word.partition("=")
        if re.fullmatch(r"--((schedule|model|data|trainer)\.)?help", flag):
            RunCLI([], ["--help"])
        if re.fullmatch(r"--.+\.help", flag):
            named = [attached] if attached else [word for word in argv[at + 1 :][:1] if word[:1] != "-"]
            RunCLI([], [flag, *(named or (["wdd.Adam"] if flag == "--optimizer.help" else []))])


@cache
def default_config(optimizer: str | None) -> dict[str, Any]:
    """The config in which nothing but the optimizer's class is chosen."""
    return RunCLI([Argument("optimizer", optimizer)] if optimizer else []).as_dict()


def _cause(error: Exception) -> str:
    """jsonargparse's report, which can run to dozens of lines, cut to what was expected."""
    text = re.sub(r"<class '([\w.]+)'>|typing\.", lambda match: match[1] or "", str(error))
    if ambiguous := re.search("Multiple subclasses.*", text):
        return ambiguous[0]
    if problems := re.findall(r"class_path '(.+)':\n *(.*[^:\n])$", text, re.M):
        return ": ".join(problems[-1])
    expected = [
        found for found in re.findall(r"Expected an? (.+?)(?:\. Got|$)", text, re.M) if found != "NoneType"
    ]
    if expected and "import" not in text.lower():
        hint = " (write decimals with a point)" if re.search(r"Got value: \d+,\d+", text) else ""
        return f"expected {' or '.join(dict.fromkeys(expected))}{hint}"
    lines = [line.strip(" -") for line in text.splitlines() if not line.rstrip().endswith(":")]
    return next((line for line in lines if "import" in line.lower() or "module" in line), lines[-1])
