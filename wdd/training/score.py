"""Scoring a checkpoint on held-out data: the `test` command."""

import math

from wdd.decay.wording import line
from wdd.errors import InputError
from wdd.runs.identity import Identity
from wdd.tasks.datamodule import DataModule
from wdd.training.capture import Execution
from wdd.training.console import score_text
from wdd.training.launch import Launch
from wdd.training.resume.checkpoint_io import identity_in, read_checkpoint
from wdd.training.task import build_task, load_data
from wdd.training.trainer import build_trainer
from wdd.training.trial import refusing_failed_allocations


@refusing_failed_allocations()
def score_checkpoint(launch: Launch) -> bool:
    """Print a checkpoint's scores, on data prepared as its run's was. False if the loss is not finite."""
    assert launch.checkpoint is not None
    config, checkpoint = launch.config, read_checkpoint(launch.checkpoint)
    trainer = build_trainer(config, training=False)
    data = load_data(config, like=checkpoint["wdd"]["data_facts"])
    task = build_task(config, data)
    try:
        task.load_state_dict(checkpoint["state_dict"], assign=True)
    except RuntimeError as error:
        cause = str(error).splitlines()[1].strip()[:200]
        raise InputError(f"--model.network does not match {launch.checkpoint}: {cause}") from None
    trainer.callbacks.append(Execution())
    trainer.test(task, datamodule=DataModule(data), verbose=False)
    scores = task.held_out_scores
    if not trainer.is_global_zero:
        return True
    if math.isfinite(scores["test/loss"]):
        now, then = Identity.of(config, data.fingerprint), identity_in(checkpoint)
        if now.data_fingerprint != then.data_fingerprint:
            print(line("data", "not the data that this run was trained and tested on"))
        if edited := [name for name in now.edited_since(then) if name in (now.code or {})]:
            print(line("code", f"{', '.join(edited)} changed since this run"))
        print(line("weights", f"after {checkpoint['global_step']:,} steps"))
        if task.metric != "loss":
            score = score_text(task.metric, scores[f"test/{task.metric}"])
            print(line(f"test {task.metric}", f"{score} of {data.held_out_sizes['test']:,} {task.examples}"))
        print(line("test loss", f"{scores['test/loss']:.4f}"))
    return math.isfinite(scores["test/loss"])
