"""The monitors in the ways that people train."""

import copy
import math
import random
from pathlib import Path
from types import SimpleNamespace

import lightning
import numpy as np
import pytest
import pytorch_optimizer
import torch
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.strategies import FSDPStrategy
from torch import nn

import wdd
from tests.callbacks.project import Memory, Project, batches, fit, fit_on_two_ranks, flat, using
from tests.running import fork_call, join
from wdd.callbacks import NormMonitor, WeightDecayMonitor
from wdd.errors import InputError
from wdd.monitor import transfer

ADAMW = using(torch.optim.AdamW, lr=0.01, weight_decay=0.5)
SCHEDULED = using(wdd.Adam, lr=0.01, weight_decay=0.01, decay="scheduled")


def fixed_in_groups(network):
    return wdd.Adam(wdd.decay_groups(network), lr=0.01, weight_decay=1.0, decay="fixed")


def by_epoch(step):
    return 0.25 ** (step // 4)


def first_gradient(data=None):
    module = Project(None)
    loss = sum(module.loss(batch) for batch in data or batches(1))
    return flat(torch.autograd.grad(loss, list(module.parameters()))).norm().item()


def float16(scale=1024):
    return MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=scale))


@pytest.mark.parametrize("optimizer", [ADAMW, SCHEDULED, using(pytorch_optimizer.Kron, weight_decay=0.1)])
def test_the_run_is_bit_identical_without_them(optimizer):
    def outcome(monitors):
        random.seed(0)
        np.random.seed(0)
        torch.manual_seed(0)
        module = Project(optimizer, nn.Sequential(nn.Linear(4, 6), nn.Dropout(), nn.Linear(6, 1)), by_epoch)
        fit(module, monitors=monitors)
        return module.state_dict(), module.trainer.optimizers[0].state_dict()["state"], torch.get_rng_state()

    watched, alone = outcome([WeightDecayMonitor(), NormMonitor(per_layer=True)]), outcome([])
    assert as_lists(watched) == as_lists(alone)


def as_lists(tree):
    return torch.utils._pytree.tree_map_only(torch.Tensor, torch.Tensor.tolist, tree)


def test_a_loss_scale_of_zero_does_not_end_the_run():
    log = fit(Project(using(torch.optim.AdamW, fused=True)), plugins=[float16(scale=0)], max_steps=1)
    assert np.isnan(log["grad_norm/loss"]).tolist() == [True]


def test_accumulated_and_unclipped():
    data = list(torch.randn(5, 8, 4))
    log = fit(Project(ADAMW), data, accumulate_grad_batches=2, gradient_clip_val=1e-3)
    assert log["grad_norm/loss"][0] == pytest.approx(first_gradient(data[:2]) / 2)
    assert log["decay/kept"] == pytest.approx([0.995**t for t in range(1, 7)])
    assert log["decay/timescale_epochs"][0] == pytest.approx(200 / 3)


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("precision", ["16-mixed", "bf16-mixed"])
def test_mixed_precision_gradients_are_unscaled(precision, fused):
    options = {"plugins": [float16()]} if precision == "16-mixed" else {"precision": precision}
    log = fit(Project(using(torch.optim.AdamW, fused=fused)), max_steps=1, **options)
    assert log["grad_norm/loss"][0] == pytest.approx(first_gradient(), rel=0.02)
    assert log["grad_norm/regularized"][0] == pytest.approx(first_gradient(), rel=0.02)


@pytest.mark.parametrize("skip", [lambda loss: loss * math.inf, lambda loss: None], ids=["overflow", "none"])
@pytest.mark.parametrize(
    ("kind", "options"), [(torch.optim.AdamW, {}), (torch.optim.AdamW, {"fused": True}), (wdd.Adam, {})]
)
def test_a_skipped_step_is_no_decay(kind, options, skip):
    class Skipping(Project):
        def training_step(self, batch, batch_idx):
            loss = 0 * self.loss(batch)
            return skip(loss) if batch_idx == 1 else loss

    module = Skipping(using(kind, lr=0.01, weight_decay=0.5, **options))
    log = fit(module, plugins=[float16()], max_epochs=1)
    assert log["decay/kept"] == pytest.approx([0.995, 0.995, 0.995**2, 0.995**3])
    assert flat(module.parameters()).norm() / module.seen[0][0].norm() == pytest.approx(0.995**3, rel=1e-5)
    assert list(log.curves["grad_norm/loss"]) == [0, 2, 3]


def test_frozen_weights_are_counted_but_not_decayed():
    def grouped(network):
        groups = [{"params": layer.parameters()} for layer in (network[0], network[2])]
        return torch.optim.AdamW(groups, lr=0.01, weight_decay=0.5)

    module = Project(grouped)
    module.network[0].requires_grad_(False)
    log = fit(module)
    weights, grads = module.seen[-1]
    assert log["weight_norm/total"][-1] == pytest.approx(weights.norm().item())
    assert log["grad_norm/regularized"][-1] == pytest.approx((grads + 0.5 * weights)[30:].norm().item())
    assert (log["decay/kept"][-1], log["decay/kept/group0"][-1]) == pytest.approx((0.995**8, 1))


def test_a_group_added_during_the_run():
    class Thawing(Project):
        def on_train_epoch_start(self):
            if self.current_epoch == 1:
                self.trainer.optimizers[0].add_param_group({"params": self.network[0].parameters()})

    log = fit(Thawing(lambda network: ADAMW(network[2])))
    assert log["decay/kept/group0"][-1] == pytest.approx(0.995**8)
    assert log["decay/kept/group1"][-1] == pytest.approx(0.995**4)


@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")
def test_tied_weights_count_once():
    network = nn.Sequential(nn.Linear(4, 4, bias=False), nn.Linear(4, 4, bias=False))
    tied = network[1].weight = network[0].weight
    size = tied.norm().item()
    log = fit(Project(lambda _: torch.optim.SGD([tied, tied]), network), max_steps=1)
    assert log["weight_norm/total"] == pytest.approx([size])


@pytest.mark.parametrize(
    ("optimizer", "factor"), [(using(torch.optim.SparseAdam), 0), (using(wdd.Adam, weight_decay=0.5), 0.5)]
)
def test_sparse_gradients(optimizer, factor):
    module = Project(optimizer, nn.Embedding(9, 3, sparse=True))
    log = fit(module, [torch.tensor([1, 1, 5])], [WeightDecayMonitor(), NormMonitor(per_layer=True)])
    weights, grads = module.seen[-1]
    assert log["decay/effective"][-1] == factor
    assert log["grad_norm/regularized"][-1] == pytest.approx((grads + factor * weights).norm().item())
    assert log["layers/network.weight/grad_norm"][-1] == pytest.approx(grads.norm().item())


def test_a_line_search_is_one_step():
    log = fit(Project(using(torch.optim.LBFGS, max_iter=3)), max_steps=2)
    assert list(log.curves["lr"]) == [0, 1]
    assert log["grad_norm/loss"][0] == pytest.approx(first_gradient())


class Manual(Project):
    """Steps its optimizers at every `every`th batch, after clipping."""

    def __init__(self, make_optimizer, every=1):
        super().__init__(make_optimizer)
        self.automatic_optimization, self.every = False, every

    def training_step(self, batch, batch_idx):
        self.manual_backward(self.loss(batch))
        if (batch_idx + 1) % self.every == 0:
            nn.utils.clip_grad_norm_(self.parameters(), 1e-3)
            for optimizer in self.trainer.strategy._lightning_optimizers:
                optimizer.step()
            self.zero_grad()


def two_optimizers(network):
    return [wdd.SGD(network[2].parameters(), 0.1, weight_decay=0.1), ADAMW(network[0])]


@pytest.mark.parametrize("scaled", [False, True])
def test_manual_accumulation_and_clipping(scaled):
    log = fit(Manual(ADAMW, every=2), plugins=[float16()] if scaled else [])
    assert log["grad_norm/loss"][0] == pytest.approx(2 * first_gradient(), rel=0.01)
    assert log["decay/timescale_epochs"] == pytest.approx([100] * 4)


def test_several_optimizers_share_the_axis_of_the_users_values():
    class Logging(Manual):
        def training_step(self, batch, batch_idx):
            self.log("loss", 1.0)
            super().training_step(batch, batch_idx)

    log = fit(Logging(two_optimizers), batches(6), log_every_n_steps=3, max_epochs=1)
    assert list(log.curves["loss"]) == [2, 5]
    assert log.curves["decay/kept/optimizer0_group0"] == pytest.approx({0: 0.99, 2: 0.99**3, 5: 0.99**6})
    assert log.curves["decay/kept"] == pytest.approx({0: 0.995, 2: 0.995**3, 5: 0.995**6})
    assert log["grad_norm/loss"][0] == pytest.approx(first_gradient())
    parts = [log[f"weight_norm/total/optimizer{index}"][0] for index in (0, 1)]
    assert parts == pytest.approx([flat(Project(None).network[i].parameters()).norm().item() for i in (2, 0)])
    assert log["weight_norm/total"][0] == pytest.approx(math.hypot(*parts))


@pytest.mark.filterwarnings("ignore:.*no optimizer")
def test_no_optimizer():
    assert fit(Project(lambda _: None)).curves == {}


@pytest.mark.parametrize("lr", [None, lambda step: 0.1])
def test_an_optimizer_that_chooses_its_own_lr(lr):
    class OwnRate(torch.optim.Optimizer):
        def step(self, closure):
            closure()

    log = fit(Project(lambda network: OwnRate(network.parameters(), {"lr": lr})))
    assert set(log.curves) == {"grad_norm/loss", "weight_norm/total"}


def test_data_without_a_length_has_no_epochs():
    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter(batches())

    log = fit(Project(ADAMW), Stream())
    assert log["decay/timescale_steps"] == pytest.approx([200] * 8)
    assert "decay/timescale_epochs" not in log.curves


def test_every_logger_gets_the_values():
    memory, table = Memory(), CSVLogger(".")
    fit(Project(ADAMW), logger=[memory, table])
    assert set(memory.curves) < set(Path(table.log_dir, "metrics.csv").read_text().split()[0].split(","))


def test_a_monitor_can_be_copied_and_used_again():
    monitor = WeightDecayMonitor()
    first = fit(Project(ADAMW), monitors=[monitor])
    assert fit(Project(ADAMW), monitors=[copy.deepcopy(monitor)]).curves == first.curves


class SaveEveryStep(lightning.Callback):
    def on_train_batch_end(self, trainer, *_):
        trainer.save_checkpoint(f"{trainer.global_step // len(trainer.optimizers)}.ckpt")


@pytest.mark.parametrize(
    "make",
    [
        lambda: Project(using(wdd.Adam, lr=0.01, weight_decay=1.0, decay="fixed"), schedule=by_epoch),
        lambda: Project(ADAMW, schedule=lambda step: 0.9**step),
        lambda: Project(SCHEDULED, schedule=by_epoch),
        lambda: Manual(two_optimizers),
        lambda: Project(using(pytorch_optimizer.Ranger, lr=0.01, weight_decay=0.5), schedule=by_epoch),
    ],
    ids=["fixed", "probed", "scheduled", "manual", "shadowed"],
)
def test_a_resume_at_any_step_logs_the_same(make, capsys):
    options = {"max_epochs": 3, "log_every_n_steps": 3}
    # The checkpoint comes first, before the monitors have heard that the step is over.
    whole = fit(make(), monitors=[SaveEveryStep(), WeightDecayMonitor(), NormMonitor()], **options).curves
    findings = capsys.readouterr().out.splitlines()
    for step in sorted(int(path.stem) for path in Path().glob("*.ckpt"))[:-1]:
        rest = {tag: {t: v for t, v in curve.items() if t >= step} for tag, curve in whole.items()}
        resumed = fit(make(), ckpt_path=f"{step}.ckpt", **options).curves
        assert resumed == {tag: curve for tag, curve in rest.items() if curve}
        later = [line for line in findings if int(line.split()[2][:-1]) >= step]
        assert capsys.readouterr().out.splitlines() == later


def test_kept_is_unknown_after_a_checkpoint_without_the_monitor(capsys):
    fit(Project(ADAMW), monitors=[SaveEveryStep()])
    log = fit(Project(ADAMW), ckpt_path="4.ckpt")
    assert "decay/kept" not in log.curves and "decay/per_step" in log.curves
    assert "decay/kept is unknown" in capsys.readouterr().out


def test_a_slow_device_delays_values_to_the_end_of_the_epoch(monkeypatch):
    class Busy:
        def query(self):
            return False

        def synchronize(self):
            waits.add(module.global_step)

    expected, waits = fit(Project(SCHEDULED, schedule=by_epoch)).curves, set()
    monkeypatch.setattr(transfer, "_events", lambda tensors: [Busy()])
    module = Project(SCHEDULED, schedule=by_epoch)
    assert fit(module).curves == expected
    assert waits == {4, 8}


@pytest.mark.gpu
@pytest.mark.parametrize("optimizer", [ADAMW, SCHEDULED])
def test_cuda_logs_the_same_and_never_waits(optimizer):
    class Strict(Project):
        def on_after_backward(self):
            torch.cuda.set_sync_debug_mode("error" if self.on_gpu and self.global_step else "default")

        def on_before_optimizer_step(self, optimizer): ...

        def on_train_batch_end(self, *_):
            torch.cuda.set_sync_debug_mode("default")

    try:
        cpu, cuda = (
            fit(Strict(optimizer, schedule=by_epoch), accelerator=name, devices=1) for name in ("cpu", "cuda")
        )
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert cuda.curves == {tag: pytest.approx(curve, rel=1e-3) for tag, curve in cpu.curves.items()}


@pytest.mark.parametrize("monitor", [WeightDecayMonitor, NormMonitor])
def test_a_strategy_that_hides_the_weights_is_refused(monitor):
    with pytest.raises(InputError, match="cannot run under FSDPStrategy"):
        monitor().setup(SimpleNamespace(strategy=FSDPStrategy()), Project(ADAMW), "fit")


def test_an_optimizer_that_is_replaced_is_still_followed():
    class Switching(Project):
        def on_train_epoch_start(self):
            if self.current_epoch == 1:
                self.trainer.optimizers = [torch.optim.SGD(self.parameters(), lr=0.1, weight_decay=0.1)]

    assert fit(Switching(ADAMW))["decay/kept"][-1] == pytest.approx(0.995**4 * 0.99**4)


def test_a_decay_set_in_the_modules_hook():
    class Late(Project):
        def on_before_optimizer_step(self, optimizer):
            optimizer.param_groups[0]["weight_decay"] = 0.5 if self.global_step >= 10 else 0.0

    log = fit(Late(using(torch.optim.AdamW, lr=0.1, weight_decay=0)), max_epochs=5)
    assert log["decay/kept"][-1] == pytest.approx(0.95**10)


def test_a_shrink_in_the_modules_hook_is_not_taken_for_no_decay(capsys):
    class ByHand(Project):
        def on_before_optimizer_step(self, optimizer):
            for param in self.parameters():
                param.data.mul_(0.98)

    log = fit(ByHand(using(torch.optim.Adam)))
    assert not [tag for tag in log.curves if tag.startswith("decay/")]
    assert "they lost 2% in a hook" in capsys.readouterr().out


def test_a_checkpoint_of_format_1_goes_on_as_an_unbroken_run(capsys):
    options = {"max_epochs": 3, "log_every_n_steps": 3}
    whole = fit(Project(fixed_in_groups, schedule=by_epoch), **options).curves
    findings = capsys.readouterr().out
    # Saved by wdd 0.1.0 after 6 steps of this run.
    old = Path(__file__).with_name("format_1.ckpt")
    resumed = fit(Project(fixed_in_groups, schedule=by_epoch), ckpt_path=old, **options).curves
    rest = {tag: {t: v for t, v in curve.items() if t >= 6} for tag, curve in whole.items()}
    assert resumed == {tag: pytest.approx(curve, rel=1e-5) for tag, curve in rest.items()}
    assert capsys.readouterr().out == findings and "exploding" in findings


def test_ddp_logs_the_mean_gradient_once(tmp_path):
    data = torch.randn(2, 8, 4, generator=torch.Generator().manual_seed(0))
    join(fork_call(fit_on_two_ranks, tmp_path, data.tolist()))
    assert Path("printed.txt").read_text().count("erase the weights") == 1
    header, *rows = (line.split(",") for line in next(Path().rglob("metrics.csv")).read_text().split())
    norms = [float(cell) for row in rows if (cell := row[header.index("grad_norm/loss")])]
    assert norms == pytest.approx([first_gradient(list(data)) / 2])
