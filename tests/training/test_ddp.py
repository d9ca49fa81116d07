import signal
from pathlib import Path

import pytest
import torch

from tests.running import (
    AUGMENTED,
    TINY,
    assert_same_run,
    checkpoint,
    finish,
    fit,
    launch,
    metrics,
    result,
    wait_for,
    wdd,
)

pytestmark = pytest.mark.usefixtures("workplace")
PLAIN = [
    *AUGMENTED,
    "--model.network_args",
    "{batch_norm: false, dropout: 0}",
    "--trainer.precision",
    "64-true",
]
TORCHRUN = ["torchrun", "--nproc_per_node", 2, "--master_addr", "127.0.0.1", "--master_port", 29617]
# The wdd command, which at its very end counts gloo's threads. One that is left can abort the exit.
COUNTING_THREADS = """
import atexit, pathlib, sys

def count():
    names = [path.read_text() for path in pathlib.Path("/proc/self/task").glob("*/comm")]
    sys.stdout.write(f"threads: {sum('gloo' in name for name in names)}\\n")

atexit.register(count)  # so it runs after wdd's own
from wdd.cli import main
sys.exit(main())
"""


# A last batch of 23 does not divide between two ranks, and one of 3 would leave a rank one image.
@pytest.mark.parametrize(
    ("program", "arguments", "images"),
    [
        (["python", "-m", "wdd"], ["--config", "ddp.yaml"], 151),
        ([*TORCHRUN, "counting.py"], [], 131),
    ],
)
def test_two_ranks_give_one_ranks_run_and_end_cleanly(program, arguments, images):
    Path("counting.py").write_text(COUNTING_THREADS)
    one = fit("one", *PLAIN, "--data.train_size", images)
    out, _ = finish(launch(*program, "fit", *TINY, *PLAIN, "--data.train_size", images, *arguments))
    (two,) = Path("lightning_logs/demo").iterdir()
    torch.testing.assert_close(
        checkpoint(two)["state_dict"], checkpoint(one)["state_dict"], rtol=0, atol=1e-7
    )
    assert metrics(two) == [pytest.approx(row, rel=1e-5) for row in metrics(one)]
    assert (result(two)["device"], result(two)["identity"]) == ("CPU × 2", result(one)["identity"])
    assert out.count("tensorboard --logdir") == len(list(two.glob("events.*"))) == 1
    assert out.count("threads: 0\n") == (2 if "counting.py" in program else 0), out


def test_one_checkpoint_has_one_test_error_on_any_number_of_ranks():
    fit("run", "--data.batch_size", 50)  # the last test batch has one image, and leaves a rank none
    command = [
        "wdd",
        "test",
        "--ckpt_path",
        "run/checkpoints/last.ckpt",
        "--model.network",
        "tests.networks.tiny",
    ]
    out, _ = finish(launch(*command, "--trainer.devices", 2))
    assert out.count(f"{result('run')['final_test_error']:.2%} of 101 images") == 1


def test_a_run_that_diverges_on_two_ranks_is_recorded_once():
    arguments = ["--optimizer", "wdd.SGD", "--optimizer.lr", "1e38", "--trainer.devices", 2]
    out, err = finish(launch("wdd", "fit", *TINY, *arguments, "--run_dir", "run"), 3)
    assert (out.count("There is no test error"), err, result("run")["status"]) == (1, "", "diverged")


def test_three_ranks_resume_exactly(capsys):
    """With three ranks the order of a sum matters, which it does not with two."""
    network = ["--model.network", "tests.networks.Stalling"]
    command = ["wdd", "fit", *TINY, *AUGMENTED, *network, "--trainer.max_epochs", 10, "--trainer.devices", 3]
    finish(launch(*command, "--run_dir", "unbroken"))
    Path("stall").touch()
    process = launch(*command, "--run_dir", "run")
    wait_for(Path("run/checkpoints/last.ckpt").exists)
    process.send_signal(signal.SIGTERM)
    finish(process, 143)
    Path("stall").unlink()
    finish(launch("wdd", "fit", "--ckpt_path", "run/checkpoints/last.ckpt", *network))
    assert_same_run("run", "unbroken")
    # Its batch norm saw thirds of each batch, so it is another run than the same config on one rank.
    assert wdd(*command[1:-2], "--run_dir", "run") == 2
    assert "processes is 1, but was 3" in capsys.readouterr().err
