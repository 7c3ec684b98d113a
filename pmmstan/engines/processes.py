"""Child processes that never outlive the call that started them."""

import contextlib
import subprocess
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from dataclasses import dataclass
from pathlib import Path

import psutil

from pmmstan.errors import StanError

_POLL_SECONDS = 0.2


@dataclass(frozen=True)
class Job:
    """A command, and the log file that receives both its stdout and its stderr."""

    command: Sequence[str | Path]
    log_path: Path
    cwd: Path | None = None
    env: Mapping[str, str] | None = None

    def read_output(self) -> str:
        """Return what the command has printed so far."""
        return self.log_path.read_text("utf-8", errors="replace") if self.log_path.exists() else ""


class JobFailedError(Exception):
    """A command exited with a nonzero status. Callers convert this to a `StanError`."""

    def __init__(self, job: Job, return_code: int) -> None:
        self.output, self.was_killed = job.read_output().strip(), return_code < 0
        if self.was_killed:
            self.output += f"\n{Path(job.command[0]).name} was stopped by signal {-return_code}."
        super().__init__(self.output)


def run_jobs(
    *jobs: Job, max_parallel: int = 1, timeout: float | None = None, on_poll: Callable[[], object] = lambda: None
) -> None:
    """Run `jobs`, calling `on_poll` periodically. A failure, a `timeout` or Ctrl-C kills all of them."""
    processes: list[subprocess.Popen[bytes]] = []
    start_lock = threading.Lock()
    stopped = threading.Event()

    def run_job(job: Job) -> None:
        with start_lock:
            if stopped.is_set():
                return
            process = _start_process(job)
            processes.append(process)
        if process.wait():
            raise JobFailedError(job, process.returncode)

    start_time = time.monotonic()
    # A thread waits on each process, so an exit is detected immediately instead of at the next poll.
    with ThreadPoolExecutor(max_parallel) as pool:
        try:
            pending = {pool.submit(run_job, job) for job in jobs}
            while pending:
                done, pending = wait(pending, _POLL_SECONDS, FIRST_EXCEPTION)
                for future in done:
                    future.result()
                if pending and timeout is not None and time.monotonic() - start_time > timeout:
                    raise TimeoutError
                if pending:
                    on_poll()
        finally:
            with start_lock:
                stopped.set()
            for process in processes:
                if process.returncode is None:
                    kill_process_tree(process.pid)


def _start_process(job: Job) -> subprocess.Popen[bytes]:
    try:
        with job.log_path.open("wb") as log:
            return subprocess.Popen(
                job.command,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=subprocess.STDOUT,
                cwd=job.cwd or job.log_path.parent,
                env=job.env,
            )
    except OSError as error:
        raise StanError(
            f"Could not start {job.command[0]} ({error.strerror}). "
            "Check that it is installed, on a disk that allows programs to run."
        ) from None


def kill_process_tree(pid: int) -> None:
    """Kill the process `pid` and its descendants."""
    with contextlib.suppress(psutil.NoSuchProcess):
        process = psutil.Process(pid)
        process.suspend()  # so that it cannot start a child after its children are listed
        children = process.children()
        process.kill()
        for child in children:
            kill_process_tree(child.pid)
