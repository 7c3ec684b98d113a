import io
import sys
import threading

import nbformat
from nbclient import NotebookClient

from pmmstan import progress


def test_short_task_prints_nothing(capfd, monkeypatch):
    monkeypatch.setattr(progress, "DELAY_SECONDS", 3600)
    with progress.show_progress("Counting", total=3) as bar:
        bar.update(3)
    assert capfd.readouterr() == ("", "")


def test_long_task_shows_progress_without_updates(monkeypatch):
    progress_shown = threading.Event()

    class MockStderr(io.StringIO):
        def write(self, text):
            if "Deriving" in text:
                progress_shown.set()
            return super().write(text)

    monkeypatch.setattr(sys, "stderr", MockStderr())
    monkeypatch.setattr(progress, "DELAY_SECONDS", 0.01)
    with progress.show_progress("Deriving"):
        assert progress_shown.wait(60)


def test_notebook_shows_progress_only_for_long_task():
    short_source = "from pmmstan import progress\nimport cmdstanpy\n"
    short_source += "progress.DELAY_SECONDS = 3600\nwith progress.show_progress('Short'): pass"
    long_source = "import time\nprogress.DELAY_SECONDS = 0.01\n"
    long_source += "with progress.show_progress('Long', 1) as bar: time.sleep(0.2); bar.update()"
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(cell) for cell in (short_source, long_source)])
    short_cell, long_cell = NotebookClient(notebook).execute().cells
    assert short_cell.outputs == []
    assert "Long" in str(long_cell.outputs)
