"""Settings of the whole process that a run needs. They are undone when it ends."""

import ctypes
import logging
import platform
import random
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import numpy as np
import torch
from lightning.fabric.utilities.warnings import PossibleUserWarning

# glibc's numbers for two of malloc's options, each with the value for a run and the default.
_MALLOC_OPTIONS = {-4: (0, 65536), -1: (2**31 - 1, 128 * 1024)}  # M_MMAP_MAX and M_TRIM_THRESHOLD
_LOG_LEVELS = {
    "lightning.pytorch": logging.WARNING,
    "lightning.fabric": logging.WARNING,
    # These two speak only when asked to.
    "lightning.pytorch.profilers": logging.INFO,
    "lightning.pytorch.callbacks.early_stopping": logging.INFO,
}


@contextmanager
def tuned_process() -> Iterator[None]:
    """Enter before torch's first parallel operation, since its threads copy the floating-point mode once."""
    with ExitStack() as undo:
        # Under L2, Adam drives weights with no loss gradient to denormals, which some CPUs are slow at.
        undo.callback(torch.set_flush_denormal, torch.tensor(1e-39).item() == 0)
        torch.set_flush_denormal(True)
        # glibc would hand every large activation back to the kernel, and fault it in again at the next step.
        for option, (value, default) in _MALLOC_OPTIONS.items() if platform.libc_ver()[0] == "glibc" else ():
            ctypes.CDLL(None).mallopt(option, value)
            undo.callback(ctypes.CDLL(None).mallopt, option, default)
        for name, level in _LOG_LEVELS.items():
            undo.callback(logging.getLogger(name).setLevel, logging.getLogger(name).level)
            logging.getLogger(name).setLevel(level)
        # A run seeds every generator, so a random search around `wdd.fit` would draw one point for ever.
        undo.callback(random.setstate, random.getstate())
        undo.callback(np.random.set_state, np.random.get_state())
        gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []
        undo.enter_context(torch.random.fork_rng(gpus))
        # A Trainer sets these two for good.
        undo.callback(setattr, torch.backends.cudnn, "benchmark", torch.backends.cudnn.benchmark)
        undo.callback(
            torch.use_deterministic_algorithms,
            torch.are_deterministic_algorithms_enabled(),
            warn_only=torch.is_deterministic_algorithms_warn_only_enabled(),
        )
        undo.enter_context(warnings.catch_warnings())
        # Lightning's guesses at what might be wrong are about loaders and launchers that wdd manages itself.
        warnings.filterwarnings("ignore", category=PossibleUserWarning)
        warnings.filterwarnings("ignore", message=".*LeafSpec.*")
        yield
