import json
import math
import shlex
import subprocess
import sys

import pytest
from PIL import Image

import wdd
from tests.decay.cases import CLOSED_FORM, kept_by_a_run
from wdd.cli import main
from wdd.config.files import SHIPPED
from wdd.data import DataSettings, load_data
from wdd.data.settings import NAMED_SOURCES
from wdd.decay.rules import RULES
from wdd.explain.answer import LIBRARIES

EXAMPLE = "--decay fixed --lr 1e-3 --weight_decay 1e-2 --epochs 100 --steps_per_epoch 98"


@pytest.fixture
def say(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(arguments, status=0):
        assert main(["explain", *shlex.split(arguments)]) == status
        printed = capsys.readouterr()
        return printed.err if status else printed.out

    return run


@pytest.fixture
def ask(say):
    return lambda arguments: json.loads(say(f"{arguments} --json"), parse_constant=pytest.fail)


def test_the_papers_setting(ask, say):
    answer = ask(EXAMPLE)
    assert answer["kept"] == pytest.approx(0.90665, abs=5e-6)
    assert answer["effective_first"] == 0.01
    assert answer["effective_last"] == pytest.approx(40.53, abs=5e-3)
    assert answer["timescale_epochs"] == pytest.approx(1e5 / 98)
    assert ask("--config adamw_fwd.yaml") == answer
    text = say(EXAMPLE)
    assert all(part in text for part in ("90.665%", "40.53", "1,020 epochs", "none to bfloat16"))


@pytest.mark.parametrize("rule", CLOSED_FORM)
def test_kept_is_what_the_optimizer_keeps(ask, rule):
    answer = ask(f"--decay {rule} --lr 0.1 --weight_decay 0.02 --epochs 20 --steps_per_epoch 5")
    cosine = [(1 + math.cos(math.pi * (step // 5) / 20)) / 2 for step in range(100)]
    kept = kept_by_a_run(wdd.Adam, cosine, lr=0.1, weight_decay=0.02, decay=rule)
    assert answer["kept"] == pytest.approx(kept, rel=1e-12)


@pytest.mark.parametrize("arguments", [EXAMPLE, "--config adamw.yaml"])
def test_it_imports_nothing_heavy(arguments):
    code = (
        "import sys; from wdd.cli import main; assert main(sys.argv[1:]) == 0;"
        "assert not {'torch', 'lightning', 'numpy', 'matplotlib'} & set(sys.modules)"
    )
    subprocess.run(
        [sys.executable, "-c", code, "explain", *arguments.split()], check=True, capture_output=True
    )


@pytest.mark.parametrize(
    ("arguments", "exact"),
    [
        ("", {"fixed", "absolute"}),
        ("--decay decoupled", {"decoupled", "independent"}),
        ("--schedule.shape constant", set(CLOSED_FORM)),
        ("--decay l2", {"l2"}),
        ("--decay tests.decay.cases.Blend", set()),
        ("--decay tests.decay.cases.Blend --optimizer.decay.fixed_share 1", {"fixed", "absolute"}),
    ],
)
def test_it_says_which_matches_are_exact(ask, arguments, exact):
    matches = ask(f"{EXAMPLE} {arguments}")["matches"]
    assert {name for name, match in matches.items() if match["exact"]} == exact
    assert matches["scheduled"]["weight_decay"] is None


def test_the_matching_weight_decays(ask):
    matches = ask(EXAMPLE)["matches"]
    found = [matches[name]["weight_decay"] for name in CLOSED_FORM]
    assert found == pytest.approx([1e-2, 1e-2, 1e-5, 1e-5, 1e-2])
    assert matches["decoupled"]["kept"] == ask(f"{EXAMPLE} --decay decoupled")["kept"]
    assert list(LIBRARIES) == list(RULES)


def test_rounding(ask):
    assert ask(f"{EXAMPLE} --weight_decay 1e-5")["realised_by_stock"] == {"float32": 0, "bfloat16": 0}
    assert ask(f"{EXAMPLE} --weight_decay 4e-5")["realised_by_stock"]["float32"] == pytest.approx(
        2.15, abs=0.01
    )


@pytest.mark.parametrize(
    ("base", "new", "moved"),
    [
        ("--config adamw", "--new_batch_size 2048", "--batch_size 2048"),
        ("--config adamc", "--new_train_size 5000", "--train_size 5000"),
        (f"{EXAMPLE} --batch_size 64", "--new_batch_size 128", "--steps_per_epoch 49"),
        (f"{EXAMPLE} --train_size 1000", "--new_train_size 3000", "--steps_per_epoch 294"),
    ],
)
def test_the_new_weight_decay_keeps_the_timescale(ask, base, new, moved):
    before = ask(f"{base} {new}")
    after = ask(f"{base} {moved} --weight_decay {before['weight_decay_keeping_timescale']['new_size']}")
    assert after["steps_per_epoch"] == before["new_steps_per_epoch"] != before["steps_per_epoch"]
    assert after["timescale_epochs"] == pytest.approx(before["timescale_epochs"])


@pytest.mark.parametrize("arguments", ["--decay tests.decay.cases.Squared", "--weight_decay 600"])
def test_no_weight_decay_is_offered_where_none_fits(ask, arguments):
    assert ask(f"{EXAMPLE} {arguments}")["weight_decay_keeping_timescale"]["twice_batch_size"] is None


@pytest.mark.parametrize(
    ("arguments", "steps"),
    [
        ("--config demo", (12, 240)),
        ("--config adamw --config ddp --trainer.devices 8", (98, 9800)),
        ("--config adamw --data.source fashion_mnist --epochs 2", (118, 236)),
        ("--epochs 2 --config adamw", (98, 9800)),
        ("--config adamw --data.val_size=5000", (88, 8800)),
        ("--config adamw --data.val_size 5000 --data.train_size 1025", (2, 200)),
        ("--config adamw --data.source photos --train_size 1026", (3, 300)),
        ("--config adamw --trainer.accumulate_grad_batches 4 --trainer.max_steps 60", (25, 60)),
        ("--lr 1 --weight_decay 0 --train_size 1281167 --batch_size=256 --epochs=90", (5005, 450_450)),
    ],
)
def test_steps(ask, arguments, steps):
    answer = ask(arguments)
    assert (answer["steps_per_epoch"], answer["total_steps"]) == steps


def test_the_known_sizes(tmp_path):
    assert len(load_data(DataSettings("digits", cache_dir=str(tmp_path))).train) == NAMED_SOURCES["digits"]


@pytest.mark.parametrize("config", sorted(path.name for path in SHIPPED.glob("*.yaml")))
def test_every_shipped_config_is_explained_within_100_columns(say, config):
    lines = say(f"--config adamw --config {config}").splitlines()
    assert lines[0].startswith("rule")
    assert max(map(len, lines)) < 100


def test_another_optimizer_brings_its_own_defaults(ask):
    answer = ask("--config sgd --optimizer torch.optim.AdamW")
    assert (answer["decay"], answer["lr"], answer["weight_decay"]) == ("decoupled", 1e-3, 1e-2)


def test_momentum_amplifies_l2(say):
    assert "λ/(1 − μ) = 0.005" in say("--config sgd")
    assert "μ" not in say("--config adam")


def test_a_users_rule_in_yaml(ask, tmp_path):
    (tmp_path / "mine.yaml").write_text(
        "optimizer:\n  init_args:\n    decay:\n      class_path: wdd.PowerRule\n"
        "      init_args: {lr_power: 1, schedule_power: 0.5}\n"
    )
    assert ask("--config adamw --config mine.yaml")["effective_last"] == pytest.approx(0.6366, abs=1e-4)


def test_json_has_no_infinity(ask):
    assert ask(f"{EXAMPLE} --schedule.shape step --schedule.drop_epochs 0.1")["effective_last"] is None


def test_flags_that_change_nothing_are_named(say):
    neighbours = "--trainer.min_epochs 1 --trainer.limit_test_batches 1 --optimizer.lr_decay 0"
    assert "ignored    --trainer.min_epochs, --trainer.limit_test" in say(f"{EXAMPLE} {neighbours}")


def test_plot(say, tmp_path):
    say(f"{EXAMPLE} --plot figure.PNG")
    with Image.open(tmp_path / "figure.PNG") as image:
        assert image.format == "PNG"


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("", "give --lr and --weight_decay, or a --config"),
        ("--lr 1e-3 --weight_decay 1", "give --steps_per_epoch"),
        ("--lr 1e-3 --weight_decay 1 --batch_size 64", "give --steps_per_epoch"),
        ("--config adamw --data.source photos", "size of photos is not known"),
        ("--config adamw --train_size 50001", "50,000 training images"),
        ("--config adamw --optimizer timm.optim.Lamb", "name its rule with --decay"),
        ("--config adamw --optimizer.weight_deacy 1", "Did you mean --optimizer.weight_decay?"),
        ("--config adamw --trainer.max_epoch 1", "Did you mean --trainer.max_epochs?"),
        ("--config adamw --shedule.floor 0.1", "none of the sections"),
        ("--config adamw --wd 1", "--wd is not a flag"),
        ("--config missing.yaml", "no such file"),
        (f"{EXAMPLE} --decay adamw", "one of l2"),
        (f"{EXAMPLE} --lr 0,001", "--optimizer.lr must be a number"),
        (f"{EXAMPLE} --lr 0", "above 0"),
        (f"{EXAMPLE} --weight_decay nan", "--optimizer.weight_decay must be a number"),
        (f"{EXAMPLE} --weight_decay -1e-2", "--optimizer.weight_decay must be a number"),
        (f"{EXAMPLE} --weight_decay 1000", "d = 1"),
        (f"{EXAMPLE} --epochs 0", "at least 1"),
        (f"{EXAMPLE} --epochs -1", "must end the run"),
        (f"{EXAMPLE} --epochs 99999999999999", "1,000,000,000,000 steps"),
        (f"{EXAMPLE} --steps_per_epoch 0", "--steps_per_epoch"),
        (f"{EXAMPLE} --schedule.warmup_epochs 100", "not shorter than the run"),
        (f"{EXAMPLE} --new_batch_size 64", "needs the present --batch_size"),
        (f"{EXAMPLE} --plot figure", "must end in"),
        (f"{EXAMPLE} --plot nowhere/figure.png", "no folder"),
        (f"{EXAMPLE} --decay scheduled --plot figure.png", "no factor to draw"),
    ],
)
def test_refusals(say, arguments, cause):
    assert cause in say(arguments, status=2)


def test_numbers_in_quotes_are_numbers(tmp_path, capsys):
    answers = []
    for quote in ("", "'"):
        config = tmp_path / "config.yaml"
        config.write_text(f"optimizer.lr: {quote}2e-3{quote}\ndata.batch_size: {quote}128{quote}\n")
        assert main(["explain", "--config", "adamw.yaml", "--config", str(config), "--json"]) == 0
        answers.append(capsys.readouterr().out)
    assert answers[0] == answers[1]
