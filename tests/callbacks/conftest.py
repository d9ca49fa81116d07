import pytest


def pytest_itemcollected(item):
    # Lightning's advice on workers and logging intervals, which tiny runs provoke.
    item.add_marker(pytest.mark.filterwarnings("ignore:::lightning.*"))


@pytest.fixture(autouse=True)
def _in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
