"""Lightning's loggers, under both of its package names."""

import csv
import os
from pathlib import Path

import lightning.pytorch
import pytest
import pytorch_lightning
import torch
from pytorch_lightning.strategies import FSDPStrategy
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import wdd
from tests.monitor.loops import take_steps
from wdd.callbacks import NormMonitor, WeightDecayMonitor
from wdd.errors import InputError

os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"  # read on import
import mlflow

pytestmark = pytest.mark.filterwarnings("ignore")
both_packages = pytest.mark.parametrize(
    "package", [lightning.pytorch, pytorch_lightning], ids=["lightning", "pl"]
)
KEPT = pytest.approx({0: 0.5, 1: 0.25, 3: 0.0625})


def optimizer_of(model):
    return torch.optim.AdamW(wdd.decay_groups(model), lr=1.0, weight_decay=0.5)


def fit(package, logger):
    class Model(package.LightningModule):
        def training_step(self, batch):
            return self.layer(batch).sum()

        def configure_optimizers(self):
            return optimizer_of(self)

    model = Model()
    model.layer = torch.nn.Linear(2, 2)
    quiet = {"enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}
    callbacks = [WeightDecayMonitor(), NormMonitor(per_layer=True)]
    trainer = package.Trainer(
        accelerator="cpu", max_epochs=1, log_every_n_steps=2, logger=logger, callbacks=callbacks, **quiet
    )
    trainer.fit(model, torch.utils.data.DataLoader(torch.ones(4, 2)))


@pytest.fixture
def store(tmp_path, monkeypatch):
    """MLflow's file store."""
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    mlflow.set_tracking_uri(uri := (tmp_path / "mlruns").as_uri())
    yield uri
    mlflow.set_tracking_uri(None)


def mlflow_curve(store, run, tag):
    return {each.step: each.value for each in mlflow.MlflowClient(store).get_metric_history(run, tag)}


@both_packages
def test_tensorboard(package):
    fit(package, logger := package.loggers.TensorBoardLogger("."))
    events = EventAccumulator(logger.log_dir).Reload()
    assert {event.step: event.value for event in events.Scalars("decay/kept/decayed")} == KEPT
    assert set(events.Tags()["tensors"]) == {"custom_scalars__config__", "findings/too_strong/text_summary"}


@both_packages
def test_csv(package):
    fit(package, logger := package.loggers.CSVLogger("."))
    rows = csv.DictReader(Path(logger.log_dir, "metrics.csv").read_text().splitlines())
    assert {int(row["step"]): float(row["decay/kept"]) for row in rows} == KEPT


@both_packages
def test_mlflow(package, store):
    fit(package, logger := package.loggers.MLFlowLogger(tracking_uri=store))
    assert mlflow_curve(store, logger.run_id, "decay/kept") == KEPT
    assert mlflow_curve(store, logger.run_id, "decay/kept.decayed") == KEPT


def test_mlflow_in_a_plain_loop(store):
    optimizer = optimizer_of(torch.nn.Linear(2, 2))
    with mlflow.start_run() as run, wdd.watch(optimizer, log=mlflow.log_metrics, every=2):
        take_steps(optimizer, range(4))
    assert mlflow_curve(store, run.info.run_id, "decay/kept.decayed") == KEPT


def test_offline_wandb(tmp_path, monkeypatch):
    for name in ("WANDB_DIR", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path))
    for name, value in {"MODE": "offline", "ERROR_REPORTING": "false", "CONSOLE": "off"}.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    import wandb

    logger = pytorch_lightning.loggers.WandbLogger(offline=True)
    try:
        fit(pytorch_lightning, logger)
        summary = logger.experiment.summary
        assert (summary["trainer/global_step"], summary["decay/kept"]) == (3, pytest.approx(0.0625))
    finally:
        wandb.teardown()


def test_flat_sharding_is_refused_under_pytorch_lightning_too():
    trainer = type("Trainer", (), {"strategy": FSDPStrategy()})
    with pytest.raises(InputError, match="cannot run under FSDPStrategy"):
        WeightDecayMonitor().setup(trainer, None, "fit")
