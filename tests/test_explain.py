import json
import math
import shlex
import subprocess
import sys

import pytest
from PIL import Image

import wdd
from tests.decay.cases import CLOSED_FORM, Squared, kept_by_a_run
from wdd.cli import main
from wdd.config.files import SHIPPED
from wdd.data import DataSettings, load_data
from wdd.data.settings import NAMED_SOURCES
from wdd.decay.rules import RULES, TABLE, NamedRule

EXAMPLE = "--decay fixed --lr 1e-3 --weight_decay 1e-2 --epochs 100 --steps_per_epoch 98"
IN_STEPS = "--lr 6e-4 --weight_decay 0.1 --steps 100000 --schedule.shape linear --schedule.warmup_steps 2000"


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


def test_it_imports_nothing_heavy():
    code = (
        "import sys; from wdd.cli import main;"
        "assert not any(main(['explain', *line.split()]) for line in sys.argv[1:]);"
        "assert not {'torch', 'lightning', 'numpy', 'matplotlib', 'jsonargparse'} & set(sys.modules)"
    )
    lines = [IN_STEPS, "--config adamw.yaml", "--config gpt.yaml"]
    subprocess.run([sys.executable, "-c", code, *lines], check=True, capture_output=True)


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
    assert (matches["fixed"]["paper"], matches["decoupled"]["paper"]) == ("Eq. 1", "Eq. 2")


@pytest.mark.parametrize(("rule", "weight_decay"), [(wdd.PowerRule(0, 3), 1e-5), (Squared(), None)])
def test_a_new_row_in_the_table_of_rules_is_all_that_it_needs(ask, say, monkeypatch, rule, weight_decay):
    monkeypatch.setitem(TABLE, "new", NamedRule(rule))
    monkeypatch.setitem(RULES, "new", rule)
    assert ask(EXAMPLE)["matches"]["new"]["weight_decay"] == weight_decay
    assert say(f"{EXAMPLE} --decay new").startswith("rule       new")


def test_a_run_counted_in_steps(ask, say):
    answer = ask(IN_STEPS)
    multipliers = [step / 2000 for step in range(1, 2001)] + [1 - step / 98_000 for step in range(98_000)]
    assert answer["kept"] == pytest.approx(math.prod(1 - 6e-5 * s for s in multipliers), rel=1e-9)
    assert (answer["total_steps"], answer["steps_per_epoch"], answer["epochs"]) == (100_000, None, None)
    assert "4.98% of the weights' size after 100,000 steps" in say(IN_STEPS)


def test_a_cosine_over_one_epoch_anneals(ask):
    answer = ask("--lr 6e-4 --weight_decay 0.1 --train_size 300e9 --batch_size 3e6 --epochs 1")
    assert (answer["total_steps"], answer["kept"]) == (100_000, pytest.approx(math.exp(-3), rel=1e-3))


def test_without_epochs_the_timescale_is_kept_as_a_share_of_the_run(ask):
    answer = ask(f"{IN_STEPS} --batch_size 512 --new_batch_size 2e3")
    assert answer["weight_decay_keeping_timescale"]["new_size"] == pytest.approx(0.1 * 2000 / 512)


def test_each_group_follows_its_own_optimizer_and_share_of_the_decay_schedule(ask, say, tmp_path):
    (tmp_path / "groups.yaml").write_text(
        """
        schedule: {shape: constant}
        decay_schedule: {shape: linear, final: 0.3, until: 0.5}
        groups:
          head: {match: fc.*, lr_scale: 10, weight_decay: 0.05}
          free: {match: bn.*, weight_decay: 0}
          muon: {match: conv.*, optimizer: {class_path: torch.optim.Muon, init_args: {lr: 0.02}}}
          other: {match: stem.*, optimizer: timm.optim.Lamb}
        """
    )
    arguments = "--config adamw --config groups.yaml --weight_decay 0.1 --steps 100"
    answer = ask(arguments)

    def kept(first_d):
        return pytest.approx(math.prod(1 - first_d * (1 + 2 * step / 100) for step in range(50)))

    assert answer["kept"] == kept(1e-4)
    found = {name: group["kept"] for name, group in answer["groups"].items()}
    assert found == {"head": kept(5e-4), "free": 1, "muon": kept(2e-3), "other": None}
    independent = answer["matches"]["independent"]
    assert (independent["kept"], independent["exact"]) == (kept(1e-4), True)
    assert "only a run can find out how timm.optim.Lamb decays" in say(arguments)


def test_decayed_takes_its_lr_from_the_optimizer_inside(ask):
    inner = "--optimizer wdd.Decayed --optimizer.optimizer timm.optim.Lion --optimizer.optimizer.lr 0.5"
    assert ask(f"{inner} {EXAMPLE}") == ask(EXAMPLE)


@pytest.mark.parametrize(
    ("flag", "why"),
    [
        ("--optimizer.cautious_decay true", "cautious"),
        ("--optimizer.decay_toward init", "initial weights"),
        ("--decay l2", "gradients"),
    ],
)
def test_it_says_why_the_size_kept_is_unknown(ask, say, flag, why):
    answer = ask(f"{EXAMPLE} {flag}")
    assert answer["kept"] is None
    assert why in answer["why_unknown"]
    assert why in say(f"{EXAMPLE} {flag}").splitlines()[2]


def test_a_users_task_is_not_imported_and_what_is_assumed_of_it_is_said(ask, say):
    assert ask("--config gpt --task absent.Task") == ask("--config gpt")
    assert "absent.Task has no epochs; if it has" in say("--config gpt --task absent.Task")
    assert ask("--config adamw --task absent.Task --steps_per_epoch 98") == ask("--config adamw")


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
        ("--config gpt", (None, 2000)),
        ("--config adamw --steps 1e3", (None, 1000)),
        ("--config adamw --steps 1e3 --steps_per_epoch 5", (5, 1000)),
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
    lines = say(f"--config {config}" if config != "ddp.yaml" else "--config adamw --config ddp").splitlines()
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


@pytest.mark.parametrize(
    "arguments",
    [EXAMPLE, "--config gpt --weight_decay 0 --decay_schedule.shape linear --decay_schedule.final 1"],
)
def test_plot(say, tmp_path, arguments):
    say(f"{arguments} --plot figure.PNG")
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
        ("--config adamw --task absent.Task", "how many batches absent.Task has"),
        ("--config adamw --optimizer timm.optim.Lamb --decay decoupled", "default lr of timm.optim.Lamb"),
        ("--config adamw --optimizer.peak_lr 1", "leave out --optimizer.peak_lr"),
        ("--config adam --optimizer.cautious_decay true", "--optimizer.cautious_decay masks"),
        ("--config adamw --optimizer.decay_toward start", "zero or init"),
        ("--config gpt --epochs 3", "no epochs"),
        ("--config gpt --steps_per_epoch 3", "no epochs"),
        (f"{IN_STEPS} --epochs 3", "give only one"),
        (f"{IN_STEPS} --steps 2.5", "--steps: must be a whole number"),
        (f"{IN_STEPS} --schedule.warmup_steps 0 --schedule.warmup_epochs 1", "counted in steps"),
        (f"{EXAMPLE} --decay adamw", "one of l2"),
        (f"{EXAMPLE} --lr 0,001", "write decimals with a point"),
        (f"{EXAMPLE} --lr 0", "above 0"),
        (f"{EXAMPLE} --weight_decay .nan", "--optimizer.weight_decay must be finite"),
        (f"{EXAMPLE} --weight_decay -1e-2", "--optimizer.weight_decay must be finite and at least 0"),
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
