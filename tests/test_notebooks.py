import nbformat
import pytest
from nbclient import NotebookClient

from tests.running import REPOSITORY


@pytest.mark.parametrize(
    ("name", "pictures", "text"),
    [("explosion", 2, "exploding"), ("sweep", 2, "16/16"), ("monitors", 0, "decay/effective")],
)
def test_the_notebook_runs(workplace, name, pictures, text):
    notebook = nbformat.read(REPOSITORY / "notebooks" / f"{name}.ipynb", as_version=4)
    NotebookClient(notebook, timeout=400, resources={"metadata": {"path": workplace}}).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert sum("image/png" in output.get("data", {}) for output in outputs) == pictures
    assert text in str(outputs)
