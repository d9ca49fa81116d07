"""Format 1 is a promise: what is pinned here must keep opening, and keep its meaning."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import yaml

import wdd as package
from tests.running import REPOSITORY, TINY, checkpoint, config_of, curves, fit, metrics, result, wdd
from wdd.runs.identity import Identity

pytestmark = pytest.mark.usefixtures("workplace")
STORED = REPOSITORY / "tests" / "runs" / "format_1"


def test_the_identity_of_a_shipped_config():
    config = config_of("--config", "adamw.yaml", "--trainer.precision", "32-true")
    assert Identity.of(config, "f00d").digest(config.defaults) == "ffdf3b508db3bd89"


def test_a_stored_checkpoint_goes_on_to_its_stored_result():
    shutil.copytree(STORED / "stopped", "run")
    assert wdd("fit", "--config", "run/config.yaml", "--ckpt_path", "run/checkpoints/last.ckpt") == 0
    (finished,) = (STORED / "lightning_logs" / "study").glob("demo*")
    assert result("run")["identity"] == result(finished)["identity"]
    assert result("run")["code"] is None
    for row, stored in zip(metrics("run"), metrics(finished), strict=True):
        assert {tag: row[tag] for tag in stored} == pytest.approx(stored, rel=1e-3)


def test_a_stored_sweep_opens_and_is_reused(capsys):
    shutil.copytree(STORED / "lightning_logs", "lightning_logs")
    runs = package.load_runs("lightning_logs/study")
    assert (runs.summary["optimizer.decay"].tolist(), len(runs.epochs)) == (["fixed"], 3)
    Path("study.yaml").write_text(json.dumps({"configs": [str(STORED / "stopped" / "config.yaml")]}))
    assert wdd("sweep", "study.yaml") == 0
    assert ", 0 to do" in capsys.readouterr().out


def test_a_stored_result_reads_as_the_same_config_does_today():
    (old,) = package.load_runs(STORED / "lightning_logs").summary.to_dict("records")
    (new,) = package.load_runs(fit("run")).summary.to_dict("records")
    new_only = {
        "run",
        "study",
        "format",
        "identity",
        "code",
        "seconds",
        "versions",
        "execution",
        "data_facts",
    }
    assert old.keys() == new.keys()
    for key in old.keys() - new_only:
        assert old[key] == (
            pytest.approx(new[key], rel=1e-4, nan_ok=True) if type(new[key]) is float else new[key]
        ), key


def stored_sweep(flags, **fields):
    """The stored sweep as 0.1.0 would have left it under other flags, and a study of those flags."""
    study = {"configs": [str(STORED / "stopped" / "config.yaml")], "set": flags}
    Path("study.yaml").write_text(yaml.safe_dump(study))
    config = config_of("--config", study["configs"][0], "--config", json.dumps(flags))
    (source,) = (STORED / "lightning_logs" / "study").glob("demo*")
    old = result(source)
    digest = Identity.of(config, old["data_fingerprint"]).settings_digest(config.defaults)
    folder = shutil.copytree(source, Path(f"lightning_logs/study/demo,seed=0,{digest}"))
    old |= {"identity": digest, "settings": old["settings"] | flags, **fields}
    (folder / "result.json").write_text(json.dumps(old))
    return digest


@pytest.mark.parametrize(
    ("flags", "difference"),
    [
        ({"trainer.max_epochs": 1}, "held its learning rate constant"),
        ({"trainer.accumulate_grad_batches": 2}, "gave any short batch the weight of a full one"),
        ({"trainer.accumulate_grad_batches": 2, "data.train_size": 128}, None),
    ],
)
def test_a_stored_run_counts_as_done_unless_its_mathematics_has_changed(capsys, flags, difference):
    digest = stored_sweep(flags)
    assert (package.load_runs("lightning_logs").summary["identity"][0] == digest) == (difference is None)
    assert wdd("sweep", "study.yaml", "--dry_run") == (2 if difference else 0)
    assert (difference or "0 to do") in "".join(capsys.readouterr())


def test_a_stored_run_that_could_stop_early_is_found_under_its_old_digest(capsys):
    stopping = {"class_path": "EarlyStopping", "init_args": {"monitor": "test/loss"}}
    callbacks = config_of(*TINY, "--trainer.callbacks", json.dumps(stopping)).trainer.callbacks
    stored_sweep({"trainer.callbacks": callbacks})
    (config,) = Path("lightning_logs").rglob("config.yaml")
    config.write_text(config.read_text().replace("n_epoch: 1", "n_epoch: 2"))
    for spacing, pending in {2: 0, 3: 1}.items():
        assert wdd("sweep", "study.yaml", "--dry_run", "--trainer.check_val_every_n_epoch", spacing) == 0
        assert f"{pending} to do" in capsys.readouterr().out


def test_a_stored_run_on_several_ranks_is_told_from_one_on_a_single_rank():
    digest = stored_sweep({}, device="CPU × 3")
    (run,) = package.load_runs("lightning_logs").summary.to_dict("records")
    assert (run["ranks"], run["identity"] == digest) == (3, False)


def stored_checkpoint(flags):
    stored = checkpoint(STORED / "stopped")
    stored["wdd"]["flags"] |= flags
    return stored


def test_a_stored_cosine_that_never_moved_goes_on_at_its_constant_lr():
    stored = stored_checkpoint({"trainer.max_epochs": 1})
    stored["wdd"] |= {"epochs": [], "batch": 2, "batch_scores": torch.ones(2, 2)}
    torch.save(stored | {"global_step": 2}, "old.ckpt")
    assert (
        wdd(
            "fit",
            "--ckpt_path",
            "old.ckpt",
            "--model.network=tests.networks.tiny",
            "--trainer.log_every_n_steps=1",
        )
        == 0
    )
    assert curves("lightning_logs/demo/version_0")["lr"] == [
        (step, pytest.approx(0.01)) for step in (2, 3, 4)
    ]


def test_a_stored_checkpoint_of_uneven_accumulation_is_tested_but_not_resumed(capsys):
    torch.save(stored_checkpoint({"trainer.accumulate_grad_batches": 2}), "old.ckpt")
    arguments = ["--ckpt_path", "old.ckpt", "--model.network", "tests.networks.tiny"]
    assert (wdd("test", *arguments), wdd("fit", *arguments)) == (0, 2)
    assert "wdd 0.1.0 gave any short batch" in capsys.readouterr().err
