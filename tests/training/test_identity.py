"""A run is never taken for another: not after an edit, nor under a flag that changes its weights."""

import importlib
import inspect
import shlex
from dataclasses import fields
from pathlib import Path

import pandas as pd
import pytest
import torch
import yaml
from lightning.pytorch import Trainer

import wdd as package
from tests.running import (
    REPOSITORY,
    TINY,
    checkpoint,
    config_of,
    fit,
    forget_local_modules,
    metrics,
    result,
    sweep_in_this_process,
    wdd,
)
from wdd.config.trainer import TrainerConfig
from wdd.runs.code import code_of
from wdd.training.task import build_task, load_data, ranks_that_matter

pytestmark = pytest.mark.usefixtures("workplace")
NET = """
from torch import nn
from parts import sizes

def net(num_classes):
    return nn.Sequential(nn.Flatten(), nn.Linear(192, sizes.WIDTH), nn.Linear(sizes.WIDTH, num_classes))
"""
RULE = """
import wdd

class Mine(wdd.Rule):
    def per_step(self, step):
        return step.lr * step.weight_decay * 9
"""
OWN = ["--model.network", "net.net"]
SWEEP = Path("lightning_logs/study")


def write(name, text):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_bytes(text.encode())
    forget_local_modules()


@pytest.fixture(autouse=True)
def own_network(workplace):
    write("net.py", NET)
    write("parts/sizes.py", "WIDTH = 16\n")


@pytest.fixture
def study(monkeypatch):
    """Writes a study of some rules."""

    def write_study(*rules):
        config = ["demo.yaml", str(REPOSITORY / "tests" / "tiny.yaml")]
        arms = [{"config": config, "name": rule, "set": {"optimizer.decay": rule}} for rule in rules]
        content = {"configs": arms, "set": {"model.network": "net.net"}, "seeds": [0, 1]}
        Path("study.yaml").write_text(yaml.safe_dump(content))

    sweep_in_this_process(monkeypatch)
    return write_study


def test_the_record_follows_imports_and_ignores_how_code_is_written():
    write("parts/unused.py", "")
    write(
        "parts/sizes.py", "WIDTH = 16\n\ndef later():\n    from .deep import DEPTH\n    import yaml, torch\n"
    )
    write("parts/deep.py", "DEPTH = 1\n")
    before = code_of(["net.net", "wdd.Adam", "torch.optim.SGD"])
    assert before.keys() == {"net.py", "parts/sizes.py", "parts/deep.py", "PyYAML"}
    assert before["PyYAML"] == yaml.__version__

    restyled = (
        NET.replace("(nn.F", "(  # λ\n    nn.F").replace("):\n", "):\n    'Doc.'\n").replace("192", "1_92")
    )
    write("net.py", "\ufeff" + restyled.replace("\n", "\r\n"))
    assert code_of(["net:net"]) == before
    write("parts/deep.py", "DEPTH = 2\n")
    assert [name for name, digest in code_of(["net.net"]).items() if digest != before[name]] == [
        "parts/deep.py"
    ]


def test_a_module_that_is_already_imported_counts_as_it_was_then():
    first = result(fit("first", *OWN))
    Path("parts/sizes.py").write_text("WIDTH = 2\n")
    second = result(fit("second", *OWN))
    assert (second["identity"], second["final_test_loss"]) == (first["identity"], first["final_test_loss"])


def test_fit_from_python_trains_the_code_that_it_records():
    flags = {"model.network": "net.net", "trainer.max_epochs": 1}
    importlib.import_module("net")
    for width in (2, 3):
        Path("parts/sizes.py").write_text(f"WIDTH = {width}\n")
        edited = package.fit(TINY[1::2], flags)
        assert len(checkpoint(edited.folder)["state_dict"]["network.1.weight"]) == width
        forget_local_modules()
        assert code_of(["net.net"]) == edited.code
        importlib.import_module("net")


def test_a_null_argument_is_not_an_absent_one(capsys):
    fit("run")
    assert wdd("fit", *TINY, "--run_dir", "run", "--model.network_args.batch_norm", "null") == 2
    assert "batch_norm is None, but was not given" in capsys.readouterr().err


@pytest.mark.parametrize("named", ["weights/start.pt", "weights"])
def test_a_file_of_starting_weights_counts_by_its_content(named):
    write("net.py", NET.replace("num_classes):", "num_classes, start):"))
    arguments = [*OWN, "--model.network_args.start", named]
    write("weights/start.pt", "one")
    first = result(fit("first", *arguments))["identity"]
    write("weights/start.pt", "other")
    assert result(fit("second", *arguments))["identity"] != first


@pytest.mark.parametrize("ended", [False, True])
def test_a_resume_across_an_edit_is_refused_until_it_is_declared_harmless(capsys, ended):
    command = ["fit", *TINY, *OWN, "--run_dir", "run"]
    assert wdd(*command, *([] if ended else ["--trainer.max_time", "{microseconds: 1}"])) == (
        0 if ended else 124
    )
    write("parts/sizes.py", "WIDTH = 4 * 4\n")
    assert wdd(*command) == wdd(*command, "--harmless_edit", "net.py") == 2
    message = capsys.readouterr().err
    assert "parts/sizes.py has changed" in message
    assert "run again" in message
    assert wdd(*command, *shlex.split(message.rpartition(" add ")[2])) == wdd(*command) == 0
    assert result("run")["identity"] == result(fit("fresh", *OWN))["identity"]
    assert metrics("run") == metrics("fresh")
    assert [edit["file"] for edit in result("run")["harmless_edits"]] == ["parts/sizes.py"]


def test_a_mended_rule_is_another_run():
    write("rule.py", RULE)
    assert wdd("fit", *TINY, "--optimizer.decay", "rule.Mine") == 0
    write("rule.py", RULE.replace(" * 9", ""))
    assert wdd("fit", *TINY, "--optimizer.decay", "rule.Mine") == 0
    assert package.load_runs("lightning_logs").summary["identity"].nunique() == 2
    assert wdd("report", "lightning_logs", "--out", "site") == 0
    assert len(pd.read_csv("site/cells.csv")) == 2


def test_a_sweep_stops_after_an_edit_and_never_mixes_the_two(study, capsys):
    study("decoupled")
    assert wdd("sweep", "study.yaml") == 0
    write("parts/sizes.py", "WIDTH = 1\n")
    for rules in (["decoupled", "fixed"], ["fixed"]):
        study(*rules)
        assert wdd("sweep", "study.yaml") == wdd("sweep", "study.yaml", "--dry_run") == 2
        message = capsys.readouterr().err
        assert all(text in message for text in ("parts/sizes.py", "--run_again", "--harmless_edit"))
    assert len(list(SWEEP.glob("*,*"))) == 2

    study("decoupled", "fixed")
    assert wdd("sweep", "study.yaml", "--run_again", "--dry_run") == 0
    assert "4 to do" in capsys.readouterr().out
    assert wdd("sweep", "study.yaml", "--run_again") == 0
    new, old = ([result(run) for run in folder.glob("*,*")] for folder in (SWEEP, Path(f"{SWEEP}_earlier")))
    assert (len(new), len(old)) == (4, 2)
    assert all(run["code"] == new[0]["code"] != old[0]["code"] for run in new)


def test_a_harmless_edit_keeps_a_sweeps_runs_and_pairs_them_with_new_ones(study, capsys):
    study("decoupled")
    assert wdd("sweep", "study.yaml") == 0
    write("parts/sizes.py", "WIDTH = 4 * 4\n")
    study("decoupled", "fixed")
    assert (
        wdd("sweep", "study.yaml", "--harmless_edit", "./parts/sizes.py") == wdd("sweep", "study.yaml") == 0
    )
    assert "4 runs, 2 to do" in capsys.readouterr().out
    assert wdd("report", SWEEP) == 0
    assert len(pd.read_csv(SWEEP / "report" / "comparisons.csv").dropna(subset="low")) == 1


@pytest.mark.parametrize("content", [b"", b'{"format": 2, "sta', b"\0" * 99])
def test_a_run_whose_result_is_not_whole_is_done_again(study, capsys, content):
    study("fixed")
    assert wdd("sweep", "study.yaml") == 0
    path = next(SWEEP.glob("*/result.json"))
    before = result(path.parent)
    for damaged in (path, SWEEP / "sweep.json"):
        damaged.write_bytes(content)
    path.with_name("config.yaml").write_bytes(b"")
    assert wdd("sweep", "study.yaml") == 0
    assert "2 runs, 1 to do" in capsys.readouterr().out
    assert result(path.parent) | {"seconds": 0} == before | {"seconds": 0}


class Ranks:
    world_size = 3


@pytest.mark.parametrize(
    ("arguments", "matters"),
    [
        (["--model.network_args", "{batch_norm: true, dropout: 0}"], True),
        (["--model.network_args", "{batch_norm: false, dropout: 0.001}"], True),
        (["--model.network", "centred.Centred"], True),
        (["--model.network_args", "{batch_norm: false, dropout: 0}"], False),
        (["--model.network_args", "{dropout: 0}", "--trainer.sync_batchnorm", "true"], False),
    ],
)
def test_the_number_of_ranks_counts_where_it_changes_the_training(arguments, matters):
    write(
        "centred.py",
        "import torch\nclass Centred(torch.nn.Linear):\n"
        "    def __init__(self): super().__init__(192, 10)\n"
        "    def forward(self, x): return super().forward((x - x.mean(0)).flatten(1))\n",
    )
    config = config_of(*TINY, *arguments)
    data = load_data(config)
    assert ranks_that_matter(config, build_task(config, data), data, Ranks) == (3 if matters else 1)


def test_early_stopping_at_another_spacing_is_another_run():
    stopping = "{class_path: EarlyStopping, init_args: {monitor: test/error, min_delta: 1, patience: 1}}"
    arguments = [
        "--trainer.max_epochs",
        9,
        "--trainer.callbacks",
        stopping,
        "--trainer.check_val_every_n_epoch",
    ]
    often, seldom = result(fit("often", *arguments, 1)), result(fit("seldom", *arguments, 3))
    assert (often["steps"], seldom["steps"]) == (10, 30)
    assert often["identity"] != seldom["identity"]
    # Under the fixed rule each step removes lr·λ = 0.01.
    assert (often["decay_kept"], seldom["decay_kept"]) == pytest.approx((0.99**10, 0.99**30))


def test_the_result_has_the_decay_that_a_callback_applied():
    write(
        "triple.py",
        "import lightning\nclass Triple(lightning.Callback):\n"
        "    def on_train_epoch_start(self, trainer, module):\n"
        "        trainer.optimizers[0].param_groups[0]['weight_decay'] = 3 if trainer.current_epoch else 1\n",
    )
    recorded = result(fit("run", "--trainer.callbacks", "triple.Triple"))
    assert recorded["decay_kept"] == pytest.approx(0.99**5 * 0.97**10)
    assert "triple.py" in recorded["code"]


OUTSIDE = {
    "callbacks": "LearningRateMonitor",
    "plugins": "lightning.pytorch.plugins.environments.LightningEnvironment",
    "check_val_every_n_epoch": 2,
    "num_sanity_val_steps": 2,
    "accelerator": "cpu",
    "devices": 1,
    "deterministic": True,
    "benchmark": True,
    "inference_mode": False,
    "use_distributed_sampler": False,
    "default_root_dir": "elsewhere",
    "max_time": "01:00:00:00",
    "logger": "{class_path: CSVLogger, init_args: {save_dir: csv}}",
    "log_every_n_steps": 1,
    "enable_checkpointing": True,
    "enable_progress_bar": False,
    "enable_model_summary": True,
    "enable_autolog_hparams": False,
    "profiler": "simple",
    "detect_anomaly": True,
    "limit_predict_batches": 1,
}
# Tests of DDP and of text cover the first three. A registry needs a service, and the last sets other flags.
TESTED_ELSEWHERE = {"strategy", "num_nodes", "val_check_interval", "model_registry", "fast_dev_run"}


def test_every_flag_of_the_trainer_is_sorted_into_or_out_of_the_identity():
    theirs = {name: option.default for name, option in inspect.signature(Trainer).parameters.items()}
    assert {spec.name: spec.default for spec in fields(TrainerConfig)} == theirs
    outside = [spec for spec in fields(TrainerConfig) if spec.metadata.get("identity") is False]
    assert {
        spec.name for spec in outside if not spec.metadata["refused"]
    } == OUTSIDE.keys() | TESTED_ELSEWHERE


@pytest.mark.filterwarnings("ignore:Anomaly")
def test_flags_outside_the_identity_leave_the_weights_alone():
    plain = fit("plain")
    other = fit("other", *(f"--trainer.{name}={value}" for name, value in OUTSIDE.items()))
    torch.testing.assert_close(
        checkpoint(other)["state_dict"], checkpoint(plain)["state_dict"], rtol=0, atol=0
    )
    assert result(other)["identity"] == result(plain)["identity"]


def test_a_precision_plugin_is_part_of_the_identity():
    plugin = "{class_path: lightning.pytorch.plugins.DoublePrecision}"
    assert config_of(*TINY, "--trainer.plugins", plugin).settings != config_of(*TINY).settings


def test_a_slurm_job_that_lost_its_gpu_does_not_train_on_the_cpu(monkeypatch, capsys):
    monkeypatch.setenv("SLURM_JOB_GPUS", "0")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert wdd("fit", *TINY, "--trainer.accelerator", "auto") == 2
    assert "asked for a GPU, but torch finds none" in capsys.readouterr().err
    assert not Path("lightning_logs").exists()
