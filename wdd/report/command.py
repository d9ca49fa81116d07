"""Say which method is better, in one HTML page with its figures (PNG, PDF, SVG) and tables (CSV, LaTeX)."""

import re
import shutil
import textwrap
from argparse import Namespace
from pathlib import Path
from typing import TYPE_CHECKING

from wdd.config.parser import Parser
from wdd.decay.wording import count
from wdd.errors import InputError, require
from wdd.report.wording import one_line

if TYPE_CHECKING:
    from wdd.report.analysis import Analysis


def main(argv: list[str]) -> int:
    """Run `wdd report`."""
    options = _parse(argv)

    import matplotlib.style

    from wdd.report.analysis import analyse
    from wdd.report.answer import not_ended
    from wdd.report.experiments import Question
    from wdd.report.figures import require_width
    from wdd.report.output import PAGE, write_report
    from wdd.runs.tables import load_runs

    require_width(options.width)
    runs = load_runs(options.dir)
    labels = dict(map(_name_and_text, options.label))
    analyses = analyse(
        runs, Question(metric=options.metric, margin=options.margin, baseline=options.baseline, labels=labels)
    )
    out = (options.out or runs.root / "report").expanduser()
    with matplotlib.rc_context():
        try:
            matplotlib.style.use(options.style)
        except (OSError, UnicodeError):
            raise InputError(
                f"--style takes a matplotlib style's name or file, not {' '.join(options.style)}"
            ) from None
        write_report(runs, analyses, out, options.figures, options.width)
    for analysis in analyses:
        _print_answer(analysis, titled=len(analyses) > 1)
    print(f"{not_ended(runs, analyses)} Wrote {out / PAGE}".lstrip())
    return 0


def _parse(argv: list[str]) -> Namespace:
    parser = Parser("report", __doc__, "wdd report lightning_logs/formulations --baseline adamw")
    parser.add_argument("dir", type=Path, metavar="DIR", help="a run, a sweep, or a folder of both")
    parser.add_argument("--out", type=Path, metavar="DIR", help="where to write (default: DIR/report)")
    parser.add_argument(
        "--baseline",
        metavar="NAME",
        help="compare every other method with this one (default: the first that the study lists)",
    )
    parser.add_argument(
        "--metric",
        default="final",
        metavar="TAG",
        help="final (default), the task's test metric at the end; lowest, its best value, which is selected "
        "on the test set; or any logged tag, such as test/loss",
    )
    parser.add_argument(
        "--margin",
        type=float,
        help="the smallest gap that matters (default: 0.01, one point, for an error; otherwise about 1%% of "
        "the best score)",
    )
    parser.add_argument(
        "--figures",
        type=int,
        default=10,
        metavar="N",
        help="draw figures for the N largest experiments (default: %(default)s)",
    )
    parser.add_argument("--width", type=float, metavar="INCHES", help="every figure's width, such as 3.25")
    parser.add_argument(
        "--style", action="append", default=[], metavar="NAME", help="a matplotlib style, or a style file"
    )
    parser.add_argument(
        "--label",
        action="append",
        default=[],
        metavar="NAME=TEXT",
        help="show a method as TEXT; repeat for more",
    )
    options = parser.parse_args(argv)
    require(options.figures >= 0, f"--figures must be at least 0, not {options.figures}")
    return options


def _name_and_text(label: str) -> tuple[str, str]:
    """A method's name may itself hold " = ", as in "gpt (decay = fixed)"."""
    match = re.fullmatch(r"(.*?\S)=(.+)", label)
    if not match:
        raise InputError(f"--label takes NAME=TEXT, such as adamw_fwd='Eq. 1', not {label!r}")
    return match[1], match[2]


def _print_answer(analysis: "Analysis", titled: bool) -> None:
    from wdd.report.answer import PAPER, as_text, key_to_verdicts

    experiment, metric = analysis.experiment, analysis.experiment.metric
    columns = min(100, shutil.get_terminal_size().columns)
    for paragraph in as_text(analysis, titled):
        print(textwrap.fill(paragraph, columns, break_on_hyphens=False, break_long_words=False), end="\n\n")
    if analysis.comparisons:
        print(
            f"Gaps in {metric.name}{', in percentage points' if metric.is_error else ''}, with 95% intervals:"
        )
        for comparison in analysis.comparisons:
            gap = comparison.at_best
            print(
                f"  {comparison.title}, {gap.scope}: {gap.reading}, {metric.gap(gap.difference.mean)} "
                f"[{metric.span(gap.interval)}] on {count(gap.difference.seeds, 'seed')}"
            )
        print(textwrap.fill(key_to_verdicts(experiment), columns))
    if analysis.claims:
        print(f"The paper is “{PAPER}”.")
    for best in analysis.best[:1]:
        method = best.method
        print(f"To repeat the setting with the best mean {method.chosen_on} ({method.title}):")
        print(f"  {one_line(best.command)}")
    print()
