"""A script that installs conda packages: `installer.py PREFIX CHANNEL SPEC...`.

It runs in a process of its own because py-rattler is asynchronous, and a notebook already has an event loop.
Each line "progress N" that it prints gives the percentage downloaded.
"""

import asyncio
import itertools
import shutil
import sys

import rattler
from filelock import FileLock
from rattler.install import InstallerReporter


class DownloadReporter(InstallerReporter):
    """Prints the percentage of `total_bytes` that has been downloaded."""

    def __init__(self, total_bytes: int) -> None:
        self.total_bytes = total_bytes
        self.download_indices = itertools.count()
        self.received_bytes: dict[int, int] = {}
        self.percent = 0

    def on_download_start(self, cache_entry: int) -> int:
        return next(self.download_indices)

    def on_download_progress(self, download_idx: int, progress: int, total: int | None) -> None:
        self.received_bytes[download_idx] = progress
        percent = min(100, 100 * sum(self.received_bytes.values()) // self.total_bytes)
        if percent > self.percent:
            self.percent = percent
            print(f"progress {percent}", flush=True)


async def install(prefix: str, channel: str, specs: list[str]) -> None:
    """Replace the contents of `prefix` with the packages `specs` and their dependencies."""
    records = await rattler.solve([channel], specs, virtual_packages=rattler.VirtualPackage.detect())
    reporter = DownloadReporter(sum(record.size or 1 for record in records))  # type: ignore[abstract]
    # An earlier installer may still be running if only its parent process was killed.
    with FileLock(f"{prefix}.lock"):
        shutil.rmtree(prefix, ignore_errors=True)
        await rattler.install(records, prefix, show_progress=False, reporter=reporter)


if __name__ == "__main__":
    try:
        asyncio.run(install(sys.argv[1], sys.argv[2], sys.argv[3:]))
    except Exception as error:
        sys.exit(str(error))
