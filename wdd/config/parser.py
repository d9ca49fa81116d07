"""The argument parser of the commands that must start without torch."""

import argparse
from typing import NoReturn

from wdd.errors import InputError


class Parser(argparse.ArgumentParser):
    """Reports a mistake in one line, and ends its help with an example."""

    def __init__(self, command: str, description: str | None, example: str) -> None:
        super().__init__(
            prog=f"wdd {command}",
            description=description,
            epilog=f"example:\n  {example}",
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
        )

    def error(self, message: str) -> NoReturn:
        raise InputError(message)
