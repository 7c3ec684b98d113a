"""Temporary directories that are removed on every exit path, and detection of a full disk."""

import errno
import os
import shutil
import signal
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path

import psutil

from pmmstan.engines.processes import kill_process_tree
from pmmstan.errors import StorageError

_TERMINATION_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]
_NO_SPACE_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_TEST_WRITE_BYTES = 2**16  # exceeds the unused space in a file's last block
_BUILD_BYTES = 2**28  # exceeds the space that a failed compiler frees by deleting its files
_parent_directory: ContextVar[Path | None] = ContextVar("parent", default=None)
_cleanup_directories: set[str] = set()


@contextmanager
def create_temporary_directory() -> Iterator[Path]:
    """Yield a temporary directory. An exception caused by a full disk is converted to `StorageError`."""
    with _unwind_on_signals():
        try:
            temporary_directory = tempfile.TemporaryDirectory(prefix="pmmstan-", dir=_parent_directory.get())
        except OSError as error:
            if error.errno in _NO_SPACE_ERRNOS:
                raise _build_no_space_error(error.errno) from error
            raise
        with temporary_directory as name:
            try:
                yield Path(name).absolute()
            except StorageError:
                raise
            except Exception as error:
                if error_number := _detect_no_space(Path(name), error):
                    raise _build_no_space_error(error_number) from error
                raise


@contextmanager
def create_shared_temporary_directory() -> Iterator[Path]:
    """Yield a directory for workers to pass to `use_parent_directory`. On exit, kill processes still running in it."""
    with create_temporary_directory() as directory:
        try:
            yield directory
        finally:
            if any(entry.is_dir() for entry in directory.iterdir()):
                for process in psutil.process_iter(["cwd"]):
                    if directory.resolve() in Path(process.info["cwd"] or "").parents:
                        kill_process_tree(process.pid)
            for marker_file in directory.glob("*.stray"):
                if not psutil.pid_exists(int(marker_file.stem)):
                    _remove_if_empty(marker_file.read_text("utf-8"))


def register_for_cleanup(directory: str) -> None:
    """Register an empty `directory` for removal if the process is killed, since its library removes it only at exit."""
    _cleanup_directories.add(directory)
    if shared_directory := _parent_directory.get():
        (shared_directory / f"{os.getpid()}.stray").write_text(directory, "utf-8")


def _remove_if_empty(directory: str) -> None:
    with suppress(OSError):
        Path(directory).rmdir()


@contextmanager
def use_parent_directory(directory: Path | None) -> Iterator[None]:
    """Create this thread's temporary directories in `directory`, if it exists here and is writable."""
    token = _parent_directory.set(directory if directory and os.access(directory, os.W_OK) else None)
    try:
        yield
    finally:
        _parent_directory.reset(token)


@contextmanager
def _unwind_on_signals() -> Iterator[None]:
    """Make SIGTERM and SIGHUP run the block's cleanup before they terminate the process."""
    received_signals: list[int] = []

    def handle_signal(signal_number: int, _frame: object) -> None:
        received_signals.append(signal_number)
        if len(received_signals) == 1:
            raise SystemExit(128 + signal_number)

    is_main_thread = threading.current_thread() is threading.main_thread()
    handled_signals = [
        signal_number
        for signal_number in _TERMINATION_SIGNALS
        if is_main_thread and signal.getsignal(signal_number) is signal.SIG_DFL
    ]
    try:
        for signal_number in handled_signals:
            signal.signal(signal_number, handle_signal)
        yield
    finally:
        for signal_number in handled_signals:
            if signal.getsignal(signal_number) is handle_signal:
                signal.signal(signal_number, signal.SIG_DFL)
        if received_signals:
            for directory in _cleanup_directories:
                _remove_if_empty(directory)
            signal.raise_signal(received_signals[0])


def _detect_no_space(directory: Path, error: Exception) -> int | None:
    """Return the errno if a full disk caused `error`. Stan reports only "iostream error", so try a test write."""
    if isinstance(error, OSError) and error.errno in _NO_SPACE_ERRNOS:
        return error.errno
    try:
        files = (file for file in directory.iterdir() if file.is_file())
        with max(files, key=lambda file: file.stat().st_size, default=directory / "probe").open("ab") as largest_file:
            largest_file.write(bytes(_TEST_WRITE_BYTES))
    except OSError as write_error:
        return write_error.errno if write_error.errno in _NO_SPACE_ERRNOS else None
    with suppress(OSError):
        if os.strerror(errno.ENOSPC) in str(error) and shutil.disk_usage(directory).free < _BUILD_BYTES:
            return errno.ENOSPC
    return None


def _build_no_space_error(error_number: int) -> StorageError:
    return StorageError(
        f"There is no space for Stan's files in the temporary directory "
        f"{str(_parent_directory.get() or tempfile.gettempdir())!r} ({os.strerror(error_number)}). "
        "Free disk space, or set TMPDIR to a directory with more."
    )
