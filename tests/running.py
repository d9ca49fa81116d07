"""Running wdd's commands as a user would, and reading what they leave behind."""

import csv
import importlib
import json
import multiprocessing
import os
import re
import subprocess
import sys
import time
from pathlib import Path

import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from wdd.cli import main
from wdd.config.arguments import read_layers
from wdd.sweep import worker
from wdd.sweep.supervisor import Supervisor
from wdd.training.launch import read_launch
from wdd.training.stopping import StopRequest
from wdd.training.task import DataCache

REPOSITORY = Path(__file__).parents[1]
TINY = ["--config", "demo.yaml", "--config", str(REPOSITORY / "tests" / "tiny.yaml")]
AUGMENTED = ["--data.crop_padding", "1", "--data.flip", "true"]


def wdd(*arguments):
    return main([str(argument) for argument in arguments])


def blocks(page, language):
    """The fenced blocks of a page of the manual."""
    return re.findall(rf"^```{language}\n(.*?)^```", (REPOSITORY / page).read_text(), re.S | re.M)


def save_files_of(page):
    """Write each block of a page that starts with a file's name to that file."""
    for block in blocks(page, "yaml") + blocks(page, "python"):
        if name := re.match(r"# (\w+\.(yaml|py))\n", block):
            Path(name[1]).write_text(block)


def forget_local_modules():
    """As if the next command started in a new process: it imports the current folder's files afresh."""
    local = {path.stem for path in Path().iterdir()}
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] in local and str(Path.cwd()) in str(module.__spec__):
            del sys.modules[name]
    importlib.invalidate_caches()


def config_of(*arguments):
    """The `RunConfig` that `fit` makes of these arguments."""
    return read_launch(read_layers([str(argument) for argument in arguments])).config


def flags_of(*arguments):
    return {entry.flag: entry.value for entry in config_of(*arguments).entries}


def fit(folder, *arguments):
    """Train the tiny network in `folder`, in this process."""
    assert wdd("fit", *TINY, "--run_dir", folder, *arguments) == 0
    return Path(folder)


def sweep_in_this_process(monkeypatch):
    """From now on a sweep starts no workers, each of which takes seconds to import torch."""

    def run_here(supervisor, environments):
        for run in supervisor._queue:
            worker._attempt(run, StopRequest(), DataCache(1))

    monkeypatch.setattr(Supervisor, "run", run_here)


def launch(*command, **options):
    """Start a program of this environment in a process of its own."""
    program, *arguments = map(str, command)
    return subprocess.Popen(
        [Path(sys.executable).parent / program, *arguments],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        **options,
    )


def finish(process, status=0):
    try:
        out, err = process.communicate(timeout=240)
    finally:
        process.kill()
    assert process.returncode == status, out + err
    return out, err


def fork(*arguments):
    """Start a command in a process of its own."""
    return fork_call(_exit_with, Path.cwd(), dict(os.environ), arguments)


def fork_call(function, *arguments):
    """Call a function in a process that has wdd imported already."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["wdd.training.fit", "torch._dynamo", "tests.running"])
    process = context.Process(target=function, args=arguments)
    process.start()
    return process


def join(*processes):
    """Wait for what `fork_call` started, all of which must succeed."""
    try:
        wait_for(lambda: not any(process.is_alive() for process in processes))
    finally:
        for process in processes:
            process.kill()
    assert [process.exitcode for process in processes] == [0] * len(processes)


def _exit_with(folder, environment, arguments):
    os.chdir(folder)
    os.environ.update(environment)
    sys.exit(wdd(*arguments))


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.005)
    return value


def checkpoint(folder):
    return torch.load(Path(folder) / "checkpoints" / "last.ckpt", weights_only=True)


def result(folder):
    return json.loads((Path(folder) / "result.json").read_text())


def metrics(folder):
    with (Path(folder) / "metrics.csv").open() as file:
        return [{tag: float(value) for tag, value in row.items() if value} for row in csv.DictReader(file)]


def curves(folder):
    """Each tag's (step, value) points, as TensorBoard reads them."""
    events = EventAccumulator(str(folder), size_guidance={"scalars": 0}).Reload()
    return {
        tag: [(point.step, point.value) for point in events.Scalars(tag)] for tag in events.Tags()["scalars"]
    }


def assert_same_run(one, other):
    torch.testing.assert_close(checkpoint(one)["state_dict"], checkpoint(other)["state_dict"], rtol=0, atol=0)
    assert metrics(one) == metrics(other)
    assert curves(one) == curves(other)
    assert result(one) | {"seconds": 0} == result(other) | {"seconds": 0}
