"""`HuggingFaceMonitor` in a real Trainer."""

import math
import shutil

import peft
import pytest
import torch
import transformers
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from wdd.callbacks import HuggingFaceMonitor

pytestmark = pytest.mark.filterwarnings("ignore")
LR, DECAY, STEPS = 0.01, 0.5, 8


def language_model():
    torch.manual_seed(0)
    sizes = {"vocab_size": 16, "n_positions": 8, "n_embd": 8, "n_layer": 1, "n_head": 1}
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))


def texts():
    tokens = torch.randint(16, (16, 8), generator=torch.Generator().manual_seed(0))
    return [{"input_ids": row, "labels": row} for row in tokens]


def train(model=None, callbacks=None, resume=None, **options):
    defaults = {
        "output_dir": "out",
        "max_steps": STEPS,
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 2,
        "learning_rate": LR,
        "weight_decay": DECAY,
        "logging_steps": 2,
        "save_strategy": "no",
        "report_to": "none",
        "use_cpu": True,
        "disable_tqdm": True,
    }
    arguments = transformers.TrainingArguments(**defaults | options)
    callbacks = [HuggingFaceMonitor()] if callbacks is None else callbacks
    trainer = transformers.Trainer(
        model or language_model(), arguments, train_dataset=texts(), callbacks=callbacks
    )
    trainer.train(resume_from_checkpoint=resume)
    return trainer


def curve(trainer, tag):
    return {row["step"]: row[tag] for row in trainer.state.log_history if tag in row}


def kept_after(steps):
    """Under the Trainer's default schedule, a line down to 0."""
    return math.prod(1 - LR * (1 - step / STEPS) * DECAY for step in range(steps))


@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize("optim", ["adamw_torch_fused", "adafactor"])
def test_the_tags_stand_beside_the_trainers_own(optim, lora, capsys):
    model, monitor = language_model(), HuggingFaceMonitor()
    if lora:
        model = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["c_attn"]))
    trainer = train(model, [monitor], optim=optim, max_grad_norm=0.01)
    assert curve(trainer, "decay/kept") == pytest.approx({step: kept_after(step) for step in (2, 4, 6, 8)})
    assert curve(trainer, "lr") == pytest.approx(curve(trainer, "learning_rate"))
    assert min(curve(trainer, "grad_norm").values()) > 0.01 or lora
    assert curve(trainer, "grad_norm/loss") == pytest.approx(curve(trainer, "grad_norm"), rel=1e-4)
    assert monitor.latest["decay/timescale_epochs"] == pytest.approx(
        monitor.latest["decay/timescale_steps"] / 4
    )
    assert "wdd, step" not in capsys.readouterr().out


def test_the_run_is_bit_identical():
    watched, alone = (
        train(callbacks=each).model.state_dict() for each in ([HuggingFaceMonitor(per_layer=True)], [])
    )
    torch.testing.assert_close(watched, alone, rtol=0, atol=0)


@pytest.mark.parametrize("restore", [False, True])
def test_a_resume_logs_the_same(restore):
    options = {"save_strategy": "steps", "save_steps": 3, "optim": "adafactor"}
    whole = train(**options)
    shutil.rmtree("out/checkpoint-6")
    resumed = train(resume="out/checkpoint-3", restore_callback_states_from_checkpoint=restore, **options)
    for tag in ("decay/kept", "weight_norm/total", "theorem1/bound"):
        assert curve(resumed, tag) == curve(whole, tag) and len(curve(whole, tag)) == 4


def test_a_checkpoint_from_before_the_monitor(capsys):
    train(callbacks=[], save_strategy="steps", save_steps=3)
    resumed = train(resume="out/checkpoint-3", save_strategy="steps", save_steps=3)
    assert not curve(resumed, "decay/kept") and list(curve(resumed, "decay/per_step")) == [4, 6, 8]
    assert "wdd, step 4: The run began without this monitor" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("options", "steps", "with_gradients"),
    [
        ({"logging_strategy": "epoch"}, [4, 8], [4, 8]),
        ({"logging_first_step": True, "logging_steps": 0.5}, [1, 4, 8], [1, 4, 8]),
        ({"logging_steps": 500}, [8], []),  # the closing summary, which does not say how hard it clipped
        ({"logging_steps": 500, "max_grad_norm": 0}, [8], [8]),
    ],
)
def test_it_logs_when_the_trainer_does(options, steps, with_gradients):
    trainer = train(**options)
    assert list(curve(trainer, "weight_norm/total")) == steps
    assert list(curve(trainer, "grad_norm/loss")) == with_gradients


def test_the_trainers_tensorboard_gets_the_tags_and_findings(tmp_path):
    train(report_to="tensorboard", learning_rate=1.0, weight_decay=0.9)
    (path,) = tmp_path.rglob("events.out.*")
    events = EventAccumulator(str(path)).Reload()
    assert [event.step for event in events.Scalars("train/decay/kept")] == [2, 4, 6, 8]
    assert {"custom_scalars__config__", "findings/too_strong/text_summary"} < set(events.Tags()["tensors"])
