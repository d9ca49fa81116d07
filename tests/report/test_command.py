import csv
import re
import subprocess
import sys
from html.parser import HTMLParser

import matplotlib as mpl
import pytest
from PIL import Image

import wdd
from tests.report.synthetic import arm, settings, write_run, write_sweep
from wdd import report
from wdd.cli import main

NAMES = {"decoupled": "<b>=1+1", "fixed": "=1+1", "l2": "$x_$", "corrected": "_名\x1b[2J"}


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text, self.addresses = [], "", []
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.addresses += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def test_a_sweep_gets_a_page_every_figure_and_tables(tmp_path, capsys):
    runs = [
        (settings(decay, lr, wd, seed), None if lr * wd > 0.05 else 0.2 + gap + seed * (0.01 + gap / 100))
        for decay, gap in {"l2": 0.05, "decoupled": 0, "fixed": 0.001}.items()
        for lr in (0.001, 0.1)
        for wd in (0, 1)
        for seed in range(3)
    ]
    sweep = write_sweep(tmp_path / "study", [*runs, (settings(seed=3, weight_decay=1), "pending")])
    assert main(["report", str(sweep)]) == 0
    opening = "Fixed decay is no different from AdamW at lr = 0.001, λ = 1. In this study of 100 epochs on"
    assert " ".join(capsys.readouterr().out.split()).startswith(opening)
    figures = ["answer", *(f"figure{n}" for n in ("1a", "1b", "2", "3-lr-weight_decay", "4-lr-weight_decay"))]
    tables = ["comparisons", "verdicts", "separability", "best"]
    assert {path.name for path in (sweep / "report").glob("[!.]*")} == {
        "index.html",
        *(f"{name}.csv" for name in (*tables, "by_setting", "cells", "runs")),
        *(f"{name}.tex" for name in tables),
        *(f"study-{figure}.{kind}" for figure in figures for kind in ("png", "pdf", "svg")),
    }
    page = Page(sweep / "report/index.html")
    assert page.tags.count("img") == 6
    assert page.tags.index("p") < page.tags.index("img") < page.tags.index("table")
    assert opening in " ".join(page.text.split())
    assert all(address.startswith(("#", "data:image/png")) for address in page.addresses)
    for words in (
        "On the Pitfalls of Weight Decay Decoupling",
        "decay is fixed (stays at full strength as lr falls), not decoupled (falls with lr)",
        "the setting that was best on other seeds, so it need not be",
        "claim 1",
        "claim 2 does not hold",
        "claim 3",
        "awaits 1 run",
        "9 runs diverged",
        "wdd fit --config",
    ):
        assert words in page.text
    assert not re.search(r"\bnan\b|None|built-in|−0\.00\b", page.text)


def test_names_stay_text(tmp_path, capsys):
    for decay, name in NAMES.items():
        write_run(tmp_path / "<i>" / name / "version_0", settings(decay), 0.2, name=name, data_source="<u>")
    assert main(["report", str(tmp_path / "<i>"), "--out", str(tmp_path / "out")]) == 0
    assert "\x1b" not in capsys.readouterr().out
    page = Page(tmp_path / "out/index.html")
    assert not {"b", "i", "u"} & set(page.tags)
    assert "=1+1 cannot be judged against <b>=1+1" in page.text
    with (tmp_path / "out/runs.csv").open(encoding="utf-8", newline="") as file:
        assert {row["name"] for row in csv.DictReader(file)} >= {"<b>=1+1", "'=1+1", "$x_$"}
    for path in (tmp_path / "out").glob("*.csv"):
        assert not re.search(r'(^|,)"?=', path.read_text("utf-8"), re.MULTILINE)
    latex = (tmp_path / "out/comparisons.tex").read_text("utf-8").partition("\n")[2]
    assert r"& \$x\_\$ &" in latex
    assert r"{}\textless{}b\textgreater{}=1+1 & no verdict & 20.00\% &" in latex
    shown = [text.get_text() for text in report.line_plots(wdd.load_runs(tmp_path))[1].legends[0].get_texts()]
    assert shown == [r"\$x_\$", "<b>=1+1", "=1+1", " _名 [2J"]


def test_a_new_report_replaces_the_last_and_nothing_else(tmp_path, capsys):
    write_run(tmp_path / "run", settings(), 0.2)
    command = ["report", str(tmp_path / "run"), "--out", str(tmp_path)]
    (tmp_path / "notes.png").write_text("mine")
    (tmp_path / "index.html").write_text("mine")
    assert main([*command, "--figures", "0"]) == 2
    assert "holds index.html" in capsys.readouterr().err
    assert (tmp_path / "index.html").read_text() == "mine"
    (tmp_path / "index.html").unlink()
    assert main(command) == 0
    assert len(list(tmp_path.glob("*.png"))) == 3
    assert main([*command, "--figures", "0", "--metric", "lowest"]) == 0
    assert [path.name for path in tmp_path.glob("*.png")] == ["notes.png"]
    assert "selected on the test set" in Page(tmp_path / "index.html").text


@pytest.mark.parametrize("format_1", [False, True])
def test_a_page_of_your_own_in_place_of_a_reports_is_kept(tmp_path, capsys, format_1):
    write_run(tmp_path / "run", settings(), 0.2)
    site = tmp_path / "site"
    command = ["report", str(tmp_path / "run"), "--out", str(site), "--figures", "0"]

    def write_report():
        assert main(command) == 0
        if format_1:
            (site / ".wdd-report").write_text("\n".join(path.name for path in site.glob("[!.]*")))

    write_report()
    write_report()
    for path in site.glob("[!.]*"):
        path.unlink()
    (site / "index.html").write_text("mine")
    assert main(command) == 2
    assert "holds index.html" in capsys.readouterr().err
    assert (site / "index.html").read_text() == "mine"


def test_figures_take_a_width_a_style_and_labels(tmp_path):
    write_sweep(tmp_path / "My study (v2)", arm("a", [0.2, 0.21]) + arm("b", [0.3, 0.32], lr=0.1))
    (tmp_path / "mine.mplstyle").write_text("axes.prop_cycle: cycler(color=['123456'])\nsavefig.bbox: tight")
    options = ["--width", "3.25", "--style", str(tmp_path / "mine.mplstyle"), "--label", "b=Ours, λ=0 & 100%"]
    assert main(["report", str(tmp_path), *options]) == 0
    assert mpl.rcParams["savefig.bbox"] is None
    out = tmp_path / "report"
    assert Image.open(out / "my_study_v2-answer.png").width == 3.25 * 180
    assert "#123456" in (out / "my_study_v2-figure2.svg").read_text("utf-8")
    assert "Ours, λ=0 & 100% is worse than a" in Page(out / "index.html").text
    assert r"Ours, $\lambda$=0 \& 100\% & worse" in (out / "comparisons.tex").read_text("utf-8")


@pytest.mark.parametrize("name", ["adamw (decay = corrected)", "AdamC"])
def test_a_method_is_found_by_its_label_or_by_what_the_page_calls_it(tmp_path, capsys, name):
    write_sweep(tmp_path, arm("adamw", [0.2, 0.21]) + arm("adamw", [0.4, 0.411], decay="corrected"))
    assert (
        main(["report", str(tmp_path), "--figures", "0", "--baseline", name, "--label", f"{name}=k=2"]) == 0
    )
    assert capsys.readouterr().out.startswith("AdamW is better than k=2")


def test_a_sweep_in_which_everything_diverged_at_once(tmp_path):
    runs = [(settings(d, lr, wd), None) for d in ("l2", "decoupled") for lr in (1e-3, 0.1) for wd in (0.1, 1)]
    assert main(["report", str(write_sweep(tmp_path, runs, epochs=1))]) == 0
    text = Page(tmp_path / "report/index.html").text
    assert "8 runs diverged" in text
    assert "wdd fit" not in text


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--margin", "1"], "0.01 is one point"),
        (["--margin", "nan"], "margin is a fraction"),
        (["--figures", "-1"], "--figures must be at least 0"),
        (["--metric", "best"], "choose from final, lowest, test/error, lr"),
        (["--metric", "lr", "--margin", "0"], "margin must be above 0"),
        (["--baseline", "adamx"], "no method is called 'adamx'; choose from adamw"),
        (["--label", "adamx=Mine"], "no method is called 'adamx'"),
        (["--label", "adamw"], "--label takes NAME=TEXT"),
        (["--width", "300"], "width is in inches"),
        (["--style", "nowhere.mplstyle"], "--style takes"),
    ],
)
def test_bad_options_are_refused(tmp_path, capsys, options, message):
    write_run(tmp_path / "run", settings(), 0.2)
    assert main(["report", str(tmp_path), *options]) == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "report").exists()


def test_help_waits_for_no_heavy_library():
    command = [sys.executable, "-X", "importtime", "-m", "wdd", "report", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "example:" in done.stdout
    assert not re.search(r"\| +(numpy|pandas|matplotlib|torch)$", done.stderr, re.MULTILINE)
