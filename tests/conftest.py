import os
import sys
from pathlib import Path

# Before torch loads. Tests run side by side, and subprocesses must sum in the same order as this process.
os.environ["OMP_NUM_THREADS"] = "1"

import pytest
import torch
from hypothesis import settings

from tests import simulated_gpu
from tests.running import forget_local_modules

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("seeded")


@pytest.fixture
def simulation():
    """Two simulated GPUs, for this test and the processes that it starts. Gives their `Activity`."""
    if obstacle := simulated_gpu.obstacle():
        pytest.skip(obstacle)
    with simulated_gpu.installed() as activity:
        yield activity


@pytest.fixture(autouse=True)
def _gpu_if_marked(request):
    if request.node.get_closest_marker("gpu") and not torch.cuda.is_available():
        request.getfixturevalue("simulation")


@pytest.fixture(scope="session")
def data_cache(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


@pytest.fixture
def workplace(tmp_path, monkeypatch, data_cache):
    """An empty current folder, from which configs can name the tests' networks."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("WDD_CACHE_DIR", str(data_cache))
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[1]), prepend=os.pathsep)
    monkeypatch.setattr(sys, "path", [str(tmp_path), *sys.path])
    monkeypatch.setattr(sys, "dont_write_bytecode", True)  # an edit within the same second must be seen
    yield tmp_path
    forget_local_modules()
