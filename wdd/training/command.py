"""The `fit` and `test` commands. Help is printed before torch is imported."""

import sys

from wdd.config.arguments import read_layers

DIVERGED = 3

FIT_HELP = """usage: wdd fit --config FILE [--config FILE ...] [--FLAG VALUE ...]

Train a network, and log what weight decay does to it. Later configs and flags win.

  --config FILE               a path, or a shipped name: demo.yaml, adam.yaml, adamw.yaml, adamw_fwd.yaml,
                              adamw_independent.yaml, adamc.yaml, adams.yaml, sgd.yaml, sgdw.yaml,
                              sgd_fwd.yaml, gpt.yaml, and ddp.yaml, which goes on top of another
  --optimizer.lr LR           the peak learning rate
  --optimizer.weight_decay λ  the strength of the decay
  --optimizer.decay RULE      l2, decoupled, fixed, absolute, independent, corrected or scheduled
  --schedule.shape SHAPE      cosine, linear, wsd, step or constant
  --task TASK                 images, text, or the import path of a wdd.Task of your own
  --data.source SOURCE        cifar10, cifar100, fashion_mnist, digits or a folder; shakespeare or a text
  --trainer.max_epochs N      the length of the run, and of its schedule
  --seed_everything N         the seed of the weights, the data order and the augmentation
  --ckpt_path FILE            resume, with the run's own settings and in its own folder
  --run_dir DIR               start in DIR, resume there, or do nothing if the run has ended
  --harmless_edit FILE        resume although you have edited FILE, since the edit changes no result
  --print_config              print every setting and exit
  --help all                  describe every flag

example:
  wdd fit --config adamw_fwd.yaml --optimizer.weight_decay 0.1 --trainer.max_epochs 20"""

TEST_HELP = """usage: wdd test --ckpt_path FILE [--FLAG VALUE ...]

Score a checkpoint on the held-out data. The run's own settings apply, and flags change them as in `fit`.

example:
  wdd test --ckpt_path lightning_logs/demo/version_0/checkpoints/last.ckpt"""


def fit(argv: list[str]) -> int:
    """Exit status: 0 when finished, 3 when diverged, and 128 plus the signal's number when stopped."""
    if _wants_short_help(argv):
        print(FIT_HELP)
        return 0
    from wdd.training.cli import show_help
    from wdd.training.fit import train
    from wdd.training.launch import read_launch
    from wdd.training.process import tuned_process
    from wdd.training.stopping import Stopped, StopRequest

    show_help(argv)
    if any(map(_asks_to_print, argv)):
        return _print_config(argv)
    launch = read_launch(read_layers(argv))
    try:
        with tuned_process():
            result = train(launch, StopRequest())
    except Stopped as stopped:
        # Lightning's launcher kills rank 0 when another rank fails, so rank 0 alone reports.
        return stopped.exit_status if stopped.on_rank_zero else 0
    return DIVERGED if result and result.status == "diverged" else 0


def test(argv: list[str]) -> int:
    if _wants_short_help(argv):
        print(TEST_HELP)
        return 0
    from wdd.training.cli import show_help
    from wdd.training.launch import read_launch
    from wdd.training.process import tuned_process
    from wdd.training.score import score_checkpoint

    show_help(argv)
    if any(map(_asks_to_print, argv)):
        return _print_config(argv, training=False)
    launch = read_launch(read_layers(argv), training=False)
    with tuned_process():
        is_finite = score_checkpoint(launch)
    if not is_finite:
        print("The test loss is not finite: these weights have diverged.", file=sys.stderr)
        return DIVERGED
    return 0


def _asks_to_print(word: str) -> bool:
    return word.partition("=")[0] == "--print_config"


def _print_config(argv: list[str], training: bool = True) -> int:
    from wdd.config.files import dump_yaml
    from wdd.training.launch import read_launch
    from wdd.training.preflight import check_without_data
    from wdd.training.process import tuned_process

    layers = read_layers([word for word in argv if not _asks_to_print(word)])
    config = read_launch(layers, training, needs_optimizer=False).config
    with tuned_process():
        check_without_data(config)
    is_short = any(word.startswith("--print_config=skip_") for word in argv)  # LightningCLI's options
    print(dump_yaml(config.chosen if is_short else config.as_dict()), end="")
    return 0


def _wants_short_help(argv: list[str]) -> bool:
    return not argv or (bool({"-h", "--help"} & set(argv)) and argv[-2:] != ["--help", "all"])
