"""Each tutorial is followed from its Markdown, and does what it tells the reader to expect."""

import csv
import re
import runpy
import shlex
from pathlib import Path

import pytest
from PIL import Image
from tensorboard.program import TensorBoard

from tests.running import REPOSITORY, curves, metrics, result, sweep_in_this_process, wdd

pytestmark = pytest.mark.usefixtures("workplace")


def follow(name, capsys, adapt=lambda text: text):
    """Save a page's files, make its edits, run its commands, and compare each quote with the latest output.

    `adapt` may shrink a file or a command. Returns what each command printed.
    """
    page = (REPOSITORY / "docs" / "tutorials" / name).read_text(encoding="utf-8")
    printed, file = [], None
    for language, block in re.findall(r"^```(\w*)\n(.*?)^```", page, re.S | re.M):
        if language == "sh":
            for command in block.splitlines():
                run(*shlex.split(adapt(command)))
                printed.append(capsys.readouterr().out)
        elif language == "text":
            assert_quoted(block, printed[-1])
        elif language == "diff":
            edit(file, block)
        else:
            file = Path(re.match(r"# (\S+)\n", block)[1])
            file.write_text(adapt(block), encoding="utf-8")
    return printed


def run(program, *arguments):
    if program == "python":
        runpy.run_path(*arguments)
    elif program == "tensorboard":  # it reads its flags, but serves nothing
        board = TensorBoard()
        board.configure([program, *arguments])
        assert list(Path(board.flags.logdir).rglob("events.out.*"))
    else:
        on_cpu = ["--trainer.accelerator=cpu"] if arguments[0] in ("fit", "sweep") else []
        assert (program, wdd(*arguments, *on_cpu)) == ("wdd", 0)


def edit(file, diff):
    lines = diff.splitlines(keepends=True)
    old, new = ("".join(line[1:] for line in lines if line[0] != other) for other in "+-")
    text = file.read_text(encoding="utf-8")
    assert text.count(old) == 1
    file.write_text(text.replace(old, new), encoding="utf-8")


def assert_quoted(quote, printed):
    """A quote leaves text out at "…". A gap and its interval come from training, so they may differ."""
    quote, printed = (
        " ".join(re.sub(r"\S+ \[\S+ to \S+\] on \d+ seeds", "GAP", text).split()) for text in (quote, printed)
    )
    for part in quote.split("…"):
        assert part.strip() in printed


def test_watch_the_explosion(capsys):
    def adapt(command):
        if "adamw" in command:
            command += " --data.source digits --trainer.max_steps 2"
        if command.startswith("wdd fit"):
            command += " --model.network tests.networks.tiny"
        return command

    _, _, printed_by_decoupled, *_ = follow("explosion.md", capsys, adapt)
    assert "wdd, step" not in printed_by_decoupled

    rules = "decoupled", "fixed"

    def both(tag):
        return ([row[tag] for row in metrics(f"lightning_logs/{rule}/version_0")] for rule in rules)

    flat, rising = both("decay/effective")
    assert flat == pytest.approx([8] * 20)
    assert (rising[0], rising[-1]) == pytest.approx((8, 1300), rel=1e-3)
    settling, exploding = both("grad_norm/regularized")
    assert settling[-1] < settling[0] == exploding[0] < exploding[-1] / 10
    falling, climbing = both("train/loss")
    assert falling[0] == climbing[0]
    assert falling[-1] < min(climbing) < climbing[-1] / 1.5

    for config, rule in zip(("adamw", "adamw_fwd"), rules, strict=True):
        folder = f"lightning_logs/{config}/version_0"
        assert result(folder)["settings"]["optimizer.decay"] == rule
        assert curves(folder)["decay/effective"][0] == (0, 0.5)


def test_check_the_decay_in_my_own_project(capsys):
    before, after = follow("own-project.md", capsys)
    assert before.count("wdd, step") == 1
    # The table's three lines and the script's own last one: no note and no warning is left.
    assert len([line for line in after.splitlines() if line]) == 4
    assert f"kept {(1 - 1e-3 * 0.1) ** 2000:.2%}" in after


def test_take_my_own_rule_to_a_verdict_and_a_figure(capsys, monkeypatch):
    def adapt(text):
        if text.startswith("wdd sweep"):
            return f"{text} --trainer.check_val_every_n_epoch 20"
        if text == "wdd report lightning_logs/idea":  # the report for print draws them
            return f"{text} --figures 0"
        return text.replace("[0.1, 1, 3, 10]", "[1, 10]").replace("[0, 1, 2, 3, 4]", "[0, 1, 2]")

    sweep_in_this_process(monkeypatch)
    monkeypatch.setattr("gc.collect", lambda: 0)  # after each run, it would walk all of pytest's objects
    explained, _, swept, *_ = follow("own-rule.md", capsys, adapt)
    assert re.search(r"^decoupled .* 53\.\d+%", explained, re.M)
    assert result("lightning_logs/small/version_0")["final_test_metric"] == pytest.approx(0.05, abs=0.02)
    assert "12 runs" in swept
    assert Path("lightning_logs/idea/report/index.html").exists()

    with Path("paper/comparisons.csv").open(encoding="utf-8") as file:
        (row,) = csv.DictReader(file)
    assert (row["method"], row["baseline"], row["verdict"]) == ("Lasting", "AdamW", "equivalent")
    assert -0.01 < float(row["low"]) < float(row["difference"]) < float(row["high"]) < 0.01
    assert "Lasting decay (ours)" in Path("paper/comparisons.tex").read_text(encoding="utf-8")
    assert Path("paper/idea-answer.pdf").exists() and Path("paper/idea-answer.svg").exists()
    with Image.open("paper/idea-answer.png") as figure:
        assert figure.width / figure.info["dpi"][0] == pytest.approx(3.25, abs=0.01)
