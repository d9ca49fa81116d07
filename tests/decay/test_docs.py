import doctest
import re
import shlex
from pathlib import Path

from wdd.cli import main

RULES_PAGE = Path(__file__).parents[2] / "docs" / "rules.md"


def blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", RULES_PAGE.read_text(encoding="utf-8"), re.DOTALL)


def test_the_transcript_is_what_explain_prints(capsys):
    [transcript] = blocks("console")
    command, _, printed = transcript.partition("\n")
    assert main(shlex.split(command)[2:]) == 0
    assert capsys.readouterr().out == printed


def test_the_python_sessions():
    assert doctest.testfile(str(RULES_PAGE), module_relative=False, encoding="utf-8") == (0, 14)


def test_the_example_rule_runs_as_printed(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    for text in (text for text in (*blocks("python"), *blocks("yaml")) if text.startswith("# ")):
        Path(text.split()[1]).write_text(text, encoding="utf-8")
    assert main(shlex.split(blocks("sh")[0])[1:]) == 0
    assert "rises from 0.01 to 0.04" in capsys.readouterr().out
