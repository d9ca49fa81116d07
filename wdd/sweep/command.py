"""The `sweep` command."""

from wdd.config.arguments import flag_pairs, read_layers
from wdd.config.parser import Parser
from wdd.errors import require
from wdd.sweep.study import read_study

DESCRIPTION = """Run a study: every config × every grid point × every seed. Run it again to resume.

A setting of `fit`, such as --data.source DIR or --config FILE, applies to every run.
--trainer.enable_checkpointing true keeps each run's final checkpoint.

On Slurm:
  --slurm.jobs N        submit an array of N jobs that share the runs
  --slurm.OPTION VALUE  any option of sbatch: partition, gpus, time, account, qos, mem...
  --slurm.setup LINE    a shell line that each job runs first; give it once for each line"""
# The words for the parser below. It refuses the last two by name; `_split` would give them a value.
_OWN = ("--help", "--dry_run", "--workers", "--run_again", "--harmless_edit", "--dry-run", "--print_config")


def main(argv: list[str]) -> int:
    """Exit status: 0 once every run has a result, 1 if some have not, and 128 plus a stopping signal."""
    parser = Parser("sweep", DESCRIPTION, "wdd sweep formulations.yaml --slurm.jobs 8 --slurm.gpus 1")
    parser.add_argument("study", metavar="STUDY.yaml", help="a path, or a shipped name such as demo.yaml")
    parser.add_argument("--dry_run", action="store_true", help="check the grid and list the pending runs")
    parser.add_argument(
        "--workers", type=int, metavar="N", help="runs at a time (default: one a GPU, or up to one a core)"
    )
    parser.add_argument(
        "--run_again",
        action="store_true",
        help="move runs of code that you have since edited aside, and redo them",
    )
    parser.add_argument(
        "--harmless_edit",
        action="append",
        default=[],
        metavar="FILE",
        help="keep the earlier runs, since your edit to FILE changes no result",
    )
    own, slurm_flags, fit_flags = _split(argv)
    options = parser.parse_args(own)
    require(
        options.workers is None or options.workers > 0, f"--workers must be at least 1, not {options.workers}"
    )
    study = read_study(options.study, read_layers(fit_flags))

    from wdd.sweep.launch import launch

    return launch(
        study, slurm_flags, options.workers, options.dry_run, options.run_again, tuple(options.harmless_edit)
    )


def _split(argv: list[str]) -> tuple[list[str], list[tuple[str, str]], list[str]]:
    """The command's own words, the Slurm options, and the words that go to every run."""
    own, passed = [], []
    words = iter(argv)
    for word in words:
        if not (word.startswith("--") or word == "-c") or word.partition("=")[0] in _OWN:
            own.append(word)
        else:
            passed += [word] if "=" in word else [word, next(words, "--")]
    pairs = list(flag_pairs(passed))
    slurm = [(flag.removeprefix("slurm."), text) for flag, text in pairs if flag.startswith("slurm.")]
    return own, slurm, [f"--{flag}={text}" for flag, text in pairs if not flag.startswith("slurm.")]
