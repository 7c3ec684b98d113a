"""The notebooks run, and their stored outputs contain no errors, warnings or local paths."""

import re
import sys
from pathlib import Path

import nbformat
import pytest
from jupyter_client import AsyncKernelManager
from jupyter_client.kernelspec import KernelSpecManager
from nbclient import NotebookClient

NOTEBOOKS = sorted((Path(__file__).parents[1] / "notebooks").glob("*.ipynb"))
MACHINE_PATH = re.compile(r"(?<![\w.<])/(?:tmp|home|root|work|Users|var|private|usr|opt)/|\b[A-Z]:\\\w")

parametrize_notebooks = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)


def get_code_cells(notebook):
    return [cell for cell in notebook.cells if cell.cell_type == "code"]


def get_outputs(notebook):
    return [output for cell in get_code_cells(notebook) for output in cell.outputs]


def has_plot(notebook):
    return any("image/png" in output.get("data", {}) for output in get_outputs(notebook))


def test_the_notebooks_are_found():
    assert NOTEBOOKS


@parametrize_notebooks
def test_stored_outputs_are_clean(path):
    notebook = nbformat.read(path, as_version=4)
    nbformat.validate(notebook)
    execution_counts = [cell.execution_count for cell in get_code_cells(notebook)]
    assert execution_counts == list(range(1, len(execution_counts) + 1)), "run it from top to bottom"
    assert has_plot(notebook)
    for output in get_outputs(notebook):
        assert output.output_type != "error", output.evalue
        assert output.get("name") != "stderr", "a warning or a progress bar; run it again once compiled"
        texts = [value for kind, value in output.get("data", {}).items() if kind.startswith("text/")]
        assert not MACHINE_PATH.search("\n".join([output.get("text", ""), *texts]))


@pytest.mark.slow
@parametrize_notebooks
@pytest.mark.cmdstan
def test_notebook_runs(path, tmp_path):
    # With empty `kernel_dirs`, "python3" resolves to this interpreter's kernel, not to a user-installed one.
    manager = AsyncKernelManager(kernel_name="python3", kernel_spec_manager=KernelSpecManager(kernel_dirs=[]))
    assert manager.kernel_spec.argv[0] == sys.executable
    notebook = nbformat.read(path, as_version=4)
    client = NotebookClient(notebook, km=manager, timeout=1200, resources={"metadata": {"path": tmp_path}})
    client.execute(cleanup_kc=True)
    assert has_plot(notebook)
