"""Dispatch to a command, importing only what that command needs."""

import io
import os
import sys
from importlib import import_module

from wdd import __version__
from wdd.errors import InputError

COMMANDS = {
    "fit": ("wdd.training.command:fit", "Train a network, and log what weight decay does to it"),
    "test": ("wdd.training.command:test", "Score a checkpoint on the test data"),
    "explain": ("wdd.explain:main", "Say what a decay setting will do, with no training"),
    "theorem": ("wdd.theorem:main", "Show the paper's Theorem 1 on a small problem"),
    "sweep": ("wdd.sweep.command:main", "Run or resume a grid of settings and seeds, here or on Slurm"),
    "report": ("wdd.report.command:main", "Turn runs into figures, tables and one HTML page"),
}

HELP = """usage: wdd COMMAND [options]

See what weight decay really does in a training run.

commands:
{commands}

`wdd COMMAND --help` lists a command's options.

example:
  wdd fit --config demo.yaml && tensorboard --logdir lightning_logs"""


def main(argv: list[str] | None = None) -> int:
    """Run the command line, and return its exit status."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # a log file's encoding may lack λ
        sys.stdout.reconfigure(errors="backslashreplace")
    command, *arguments = (sys.argv[1:] if argv is None else argv) or ["--help"]
    if command in ("-h", "--help"):
        print(HELP.format(commands="\n".join(f"  {name:9}{job}" for name, (_, job) in COMMANDS.items())))
        return 0
    if command == "--version":
        print("wdd", __version__)
        return 0
    if command not in COMMANDS:
        print(f"wdd: error: no command {command!r}; choose from {', '.join(COMMANDS)}", file=sys.stderr)
        return 2
    if "" not in sys.path:
        sys.path.append("")  # as under `python -m wdd`, a config can name a class in the current folder
    module, function = COMMANDS[command][0].split(":")
    try:
        return getattr(import_module(module), function)(arguments)
    except BrokenPipeError:  # the reader, such as `head`, has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + 13  # as if SIGPIPE had ended it
    except (InputError, OSError) as error:
        print(f"wdd {command}: error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
