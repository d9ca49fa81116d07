import pytest
import torch


@pytest.fixture(autouse=True)
def _in_a_workplace(workplace, monkeypatch):
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    yield
    torch.use_deterministic_algorithms(False)  # --trainer.deterministic turns it on for the process
