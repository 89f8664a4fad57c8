from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

pytestmark = pytest.mark.slow

FOLDER = Path(__file__).parents[1] / "demos"


@pytest.mark.parametrize("path", sorted(FOLDER.glob("*.ipynb")), ids=lambda path: path.stem)
def test_the_notebook_is_stored_clean_and_runs(path, monkeypatch):
    notebook = nbformat.read(path, 4)
    assert not any(cell.get("outputs") for cell in notebook.cells)
    monkeypatch.setenv("IRLKIT_QUICK", "1")
    NotebookClient(notebook, timeout=900, resources={"metadata": {"path": FOLDER}}).execute()
    assert any(
        "image/png" in each.get("data", {}) for cell in notebook.cells for each in cell.get("outputs", ())
    )
