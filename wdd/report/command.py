"""Turn a sweep, or plain `fit` runs, into one HTML page, PNG and PDF figures, and CSV tables."""

from pathlib import Path
from typing import TYPE_CHECKING

from wdd.config.parser import Parser
from wdd.decay.wording import count
from wdd.errors import require
from wdd.report import MARGIN
from wdd.report.wording import one_line, signed, span

if TYPE_CHECKING:
    from wdd.report.analysis import Analysis


def main(argv: list[str]) -> int:
    """Run `wdd report`."""
    parser = Parser("report", __doc__, "wdd report lightning_logs/formulations")
    parser.add_argument("dir", type=Path, metavar="DIR", help="a run, a sweep, or a folder of both")
    parser.add_argument("--out", type=Path, metavar="DIR", help="where to write (default: DIR/report)")
    parser.add_argument(
        "--metric",
        choices=("final", "lowest"),
        default="final",
        help="the last epoch's test error (default), or the lowest, which is selected on the test set",
    )
    parser.add_argument(
        "--margin",
        type=float,
        default=MARGIN,
        help="the smallest gap in error that matters, as a fraction (default: %(default)s, one point)",
    )
    parser.add_argument(
        "--figures",
        type=int,
        default=10,
        metavar="N",
        help="draw figures for the N largest experiments (default: %(default)s)",
    )
    options = parser.parse_args(argv)
    require(options.figures >= 0, f"--figures must be at least 0, not {options.figures}")

    from wdd.report.analysis import analyse
    from wdd.report.output import PAGE, write_report
    from wdd.runs.tables import load_runs

    runs = load_runs(options.dir)
    out = (options.out or runs.root / "report").expanduser()
    analyses = analyse(runs, options.metric, options.margin)
    write_report(runs, analyses, out, options.metric, options.margin, options.figures)
    selected = ", on the lowest error (selected on the test set)" if options.metric == "lowest" else ""
    print(
        f"Differences in points, with joint 95% intervals and a margin of ±{100 * options.margin:g}{selected}"
    )
    for analysis in analyses:
        _print_summary(analysis)
    print(f"\nWrote {out / PAGE}")
    return 0


def _print_summary(analysis: "Analysis") -> None:
    experiment = analysis.experiment
    provisional = f" (provisional: {experiment.pending:,} to come)" if experiment.pending else ""
    print(f"\n{experiment.title}: {count(len(experiment.runs), 'run')}{provisional}")
    for finding in analysis.findings:
        difference = signed(finding.difference.mean)
        if finding.difference.seeds > 1:
            difference += f" [{span(finding.interval)}]"
        print(
            f"  claim {finding.claim}: {finding.verdict}. {finding.first} − {finding.second} = {difference}"
        )
        print(f"    {'; '.join([finding.scope, *finding.notes])}")
    for best in analysis.best[:1]:
        print(f"  best: {one_line(best.command)}")
