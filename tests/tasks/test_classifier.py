"""`Classifier` and `ImageDataModule` in a stock Trainer, as a user of Lightning would hold them."""

import copy
import math
from pathlib import Path

import pytest
import torch
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, TensorDataset

import wdd
from tests import networks
from tests.running import REPOSITORY, blocks, checkpoint, curves, fit, result

pytestmark = [
    pytest.mark.usefixtures("workplace"),
    pytest.mark.filterwarnings("ignore::lightning.fabric.utilities.warnings.PossibleUserWarning"),
]


def trainer(**options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    return Trainer(accelerator="cpu", **quiet | options)


@pytest.fixture
def images():
    generator = torch.Generator().manual_seed(0)
    return TensorDataset(torch.randn(22, 3, 8, 8, generator=generator), torch.arange(22) % 10)


@pytest.mark.parametrize("smoothing", [0.0, 0.2])
def test_with_any_loader_it_is_a_bare_loop_under_torchs_cosine(images, smoothing):
    network = networks.tiny(10, dropout=0)
    bare, loader = copy.deepcopy(network), DataLoader(images, 8)
    model = wdd.Classifier(
        network, lambda params: wdd.Adam(params, 1e-2, weight_decay=0.5), label_smoothing=smoothing
    )
    (fitted := trainer(max_epochs=4)).fit(model, loader, loader)

    optimizer = torch.optim.AdamW(bare.parameters(), 1e-2, weight_decay=0.5)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 4)
    for _ in range(4):
        for inputs, labels in loader:
            optimizer.zero_grad()
            cross_entropy(bare(inputs), labels, label_smoothing=smoothing).backward()
            optimizer.step()
        scheduler.step()
    torch.testing.assert_close(network.state_dict(), bare.state_dict(), atol=1e-5, rtol=1e-4)
    logits, labels = bare.eval()(images.tensors[0]), images.tensors[1]
    scores = {
        "loss": cross_entropy(logits, labels).item(),
        "error": (logits.argmax(1) != labels).sum().item() / 22,
    }
    assert {name: fitted.callback_metrics[f"val/{name}"].item() for name in scores} == pytest.approx(
        scores, rel=1e-4
    )
    tested = fitted.test(model, loader, verbose=False)
    torch.testing.assert_close(torch.cat(fitted.predict(model, loader)), logits, atol=1e-4, rtol=1e-4)
    assert tested == [pytest.approx({f"test/{name}": value for name, value in scores.items()}, rel=1e-4)]


def test_stock_callbacks_find_its_scores_and_its_checkpoints_resume():
    def run(folder, callbacks=(), **options):
        torch.manual_seed(0)
        model = wdd.Classifier(networks.tiny(10, dropout=0))
        data = wdd.ImageDataModule("digits", batch_size=32, train_size=64, val_size=20)
        saver = ModelCheckpoint(folder, filename="{epoch}", monitor="val/loss", save_top_k=-1)
        (fitted := trainer(max_epochs=4, callbacks=[saver, *callbacks])).fit(model, data, **options)
        return fitted, model

    whole = run("whole")[1]
    stopped = run("part", [EarlyStopping("test/error", min_delta=1, patience=1)])[0]
    assert stopped.global_step == 4
    resumed = run("rest", ckpt_path="part/epoch=1.ckpt")[1]
    torch.testing.assert_close(resumed.state_dict(), whole.state_dict(), rtol=0, atol=0)
    loaded = wdd.Classifier.load_from_checkpoint("whole/epoch=3.ckpt", network=networks.tiny(10))
    torch.testing.assert_close(loaded.state_dict(), whole.state_dict())
    with pytest.raises(ValueError, match="network="):
        wdd.Classifier.load_from_checkpoint("whole/epoch=3.ckpt")


def test_a_loader_of_no_length_anneals_over_max_steps(images):
    model, seen = wdd.Classifier(networks.tiny(10)), []
    model.on_train_batch_start = lambda *_: seen.append(model.optimizers().param_groups[0]["lr"])
    trainer(max_steps=5).fit(model, (images[:4] for _ in range(99)))
    assert seen == pytest.approx([1e-3 * (1 + math.cos(math.pi * step / 5)) / 2 for step in range(5)])
    with pytest.raises(ValueError, match="max_steps"):
        trainer(max_epochs=2).fit(wdd.Classifier(networks.tiny(10)), (images[:4] for _ in range(9)))


def test_it_opens_what_fit_wrote():
    arguments = ["--model.network", "wdd.resnet18", "--model.network_args.stem", "cifar"]
    folder = fit("run", *arguments, "--trainer.max_steps", 1, "--data.test_size", 20)
    model = wdd.Classifier.load_from_checkpoint(folder / "checkpoints" / "last.ckpt")
    (scores,) = trainer().test(model, wdd.ImageDataModule("digits", test_size=20), verbose=False)
    assert scores["test/loss"] == pytest.approx(result(folder)["final_test_loss"], rel=1e-5)


def test_it_opens_format_1_and_imports_no_network_unasked():
    path = REPOSITORY / "tests" / "runs" / "format_1" / "stopped" / "checkpoints" / "last.ckpt"
    stored = checkpoint(path.parents[1])
    with pytest.raises(ValueError, match=r"tests\.networks\.tiny.*network="):
        wdd.Classifier.load_from_checkpoint(path)
    model = wdd.Classifier.load_from_checkpoint(path, network=networks.tiny(10))
    torch.testing.assert_close(model.state_dict(), stored["state_dict"])

    name = "torchvision.models.shufflenet_v2_x0_5"
    stored["wdd"]["flags"]["model.network"] = name
    network = pytest.importorskip("torchvision").models.shufflenet_v2_x0_5(num_classes=10)
    torch.save(stored | {"state_dict": wdd.Classifier(network).state_dict()}, "other.ckpt")
    assert wdd.Classifier.load_from_checkpoint("other.ckpt").network.fc.weight.equal(network.fc.weight)


def test_the_manuals_python_runs():
    """On a few images."""
    shipped = (REPOSITORY / "configs" / "demo.yaml").read_text()
    Path("demo.yaml").write_text(f"{shipped}data.train_size: 16\ndata.test_size: 16\n")
    names = {}
    for snippet in blocks("docs/python.md", "python"):
        exec(snippet.replace("batch_size=128", "batch_size=8, train_size=16, test_size=16"), names)
    assert vars(names["result"]) == result(names["result"].folder) | {"folder": names["result"].folder}
    assert names["network"].fc.weight.equal(
        checkpoint(names["result"].folder)["state_dict"]["network.fc.weight"]
    )
    logged = curves("lightning_logs/version_0")
    assert logged["test/error"][-1] == (
        9,
        pytest.approx(names["trainer"].callback_metrics["test/error"].item()),
    )
    assert logged["decay/effective"][-1][1] > 0.5
