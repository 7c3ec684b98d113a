"""Progress bars that appear only for long-running work."""

import sys
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from tqdm import TqdmWarning

with warnings.catch_warnings():
    # A notebook without ipywidgets falls back to a text bar, which needs no warning.
    warnings.simplefilter("ignore", TqdmWarning)
    from tqdm.auto import tqdm

DELAY_SECONDS = 2.0
_REFRESH_SECONDS = 0.5


class ProgressBar(tqdm):
    """A tqdm bar that creates no monitor thread or multiprocessing lock."""

    monitor_interval = 0


ProgressBar.set_lock(threading.RLock())


@contextmanager
def show_progress(description: str, total: int | None = None, is_enabled: bool = True) -> Iterator[ProgressBar]:
    """Yield a bar that appears after DELAY_SECONDS. Without `total`, it shows only the elapsed time."""
    bar_format = "{l_bar}{bar}| {elapsed}<{remaining}" if total else "{desc}: {elapsed}"
    finished = threading.Event()
    is_enabled = is_enabled and sys.stderr is not None  # None under pythonw
    # A log file records every redraw, so redraw rarely unless the output is interactive.
    min_interval = (
        0.1 if (hasattr(sys.stderr, "isatty") and sys.stderr.isatty()) or "ipykernel" in sys.modules else 10.0
    )
    with ProgressBar(
        desc=description,
        total=total,
        delay=DELAY_SECONDS,
        leave=False,
        miniters=0,
        mininterval=min_interval,
        bar_format=bar_format,
        **({} if is_enabled else {"disable": True}),
    ) as bar:
        # tqdm draws only when updated, and one long call makes no updates.
        def refresh_bar() -> None:
            while not finished.wait(_REFRESH_SECONDS):
                bar.update(0)

        refresh_thread = threading.Thread(target=refresh_bar, daemon=True)
        refresh_thread.start()
        try:
            yield bar
        finally:
            finished.set()
            refresh_thread.join()
