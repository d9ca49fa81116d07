"""A stranger's Lightning project, and a logger that remembers."""

import os
import sys

import lightning
import torch
from lightning.pytorch.loggers import CSVLogger, Logger
from torch import nn

from wdd.callbacks import NormMonitor, WeightDecayMonitor


class Memory(Logger):
    name = version = "memory"

    def __init__(self):
        super().__init__()
        self.curves = {}

    def log_metrics(self, metrics, step=None):
        for tag, value in metrics.items():
            assert type(value) is float or tag == "epoch"
            assert step not in self.curves.setdefault(tag, {})
            self.curves[tag][step] = value

    def log_hyperparams(self, params): ...

    def __getitem__(self, tag):
        return list(self.curves[tag].values())


class Project(lightning.LightningModule):
    """Regression. `schedule` maps the step to a multiplier of lr. `seen` holds each step's θ and g."""

    def __init__(self, make_optimizer, network=None, schedule=None):
        super().__init__()
        torch.manual_seed(0)
        self.network = network or nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 1))
        self.make_optimizer, self.schedule, self.seen = make_optimizer, schedule, []

    def loss(self, batch):
        return (self.network(batch) - 1).square().mean()

    def training_step(self, batch, batch_idx):
        return self.loss(batch)

    def configure_optimizers(self):
        optimizer = self.make_optimizer(self.network)
        if self.schedule is None:
            return optimizer
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, self.schedule)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    def on_before_optimizer_step(self, optimizer):
        params = [param for group in optimizer.param_groups for param in group["params"]]
        grads = [torch.zeros_like(p) if p.grad is None else p.grad.to_dense() for p in params]
        self.seen.append((flat(params), flat(grads)))


def flat(tensors):
    return torch.cat([torch.empty(0), *(tensor.detach().double().flatten() for tensor in tensors)])


def using(kind, **options):
    return lambda network: kind(network.parameters(), **options)


def batches(count=4):
    """The same batch every time, so that a resume within an epoch sees the same data."""
    return [torch.randn(8, 4, generator=torch.Generator().manual_seed(1))] * count


def fit(module, data=None, monitors=None, callbacks=(), ckpt_path=None, **options):
    """Train, and return the logger."""
    monitors = [WeightDecayMonitor(), NormMonitor()] if monitors is None else monitors
    defaults = {
        "accelerator": "cpu",
        "logger": Memory(),
        "max_epochs": 2,
        "log_every_n_steps": 1,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    trainer = lightning.Trainer(callbacks=[*monitors, *callbacks], **defaults | options)
    loader = torch.utils.data.DataLoader(batches() if data is None else data, batch_size=None)
    trainer.fit(module, loader, ckpt_path=ckpt_path, weights_only=True)
    return trainer.logger


def fit_on_two_ranks(folder, data):
    """Train with a decay that is too strong. For a process of its own."""
    os.chdir(folder)
    sys.stdout = (folder / "printed.txt").open("a", buffering=1)
    module = Project(using(torch.optim.AdamW, lr=1, weight_decay=5))
    fit(module, [*torch.tensor(data)], logger=CSVLogger("."), strategy="ddp_fork", devices=2, max_epochs=1)
