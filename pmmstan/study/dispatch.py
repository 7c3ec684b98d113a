"""Parallel execution of a study's tasks with joblib, with recovery from terminated workers."""

from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pmmstan.engines.temporary_directories import create_shared_temporary_directory, use_parent_directory
from pmmstan.errors import PmmError
from pmmstan.study.worker import Estimates, Task

_WORKER_DIED_MESSAGE = "The worker died each time that it ran this replicate. It may have run out of memory."


def run_tasks_in_order(build_task: Callable[[int], Task], task_count: int, n_jobs: int | None) -> Generator[Estimates]:
    """Yield the result of `build_task(index)` for each index in order. `build_task` must be deterministic."""
    from joblib import effective_n_jobs

    with ExitStack() as stack:
        # joblib kills workers without cleanup, so their files go in a directory that this process removes.
        temporary_directory = (
            stack.enter_context(create_shared_temporary_directory()) if effective_n_jobs(n_jobs) > 1 else None
        )
        results = stack.enter_context(
            closing(_WorkerPool(build_task, n_jobs, temporary_directory).run_tasks(range(task_count)))
        )
        buffered_results: dict[int, Estimates] = {}
        for index in range(task_count):
            while index not in buffered_results:
                buffered_results.update([next(results)])
            yield buffered_results.pop(index)
        next(results, None)  # joblib kills its workers unless the generator is exhausted


@dataclass(frozen=True)
class _WorkerPool:
    """Runs tasks in joblib's workers, and retries them if a worker is terminated."""

    build_task: Callable[[int], Task]
    n_jobs: int | None
    temporary_directory: Path | None

    def run_tasks(self, indices: Sequence[int]) -> Generator[tuple[int, Estimates]]:
        """Yield (index, result) pairs. If a worker dies, bisect the unfinished tasks to isolate the cause."""
        is_single_task = len(indices) == 1
        while indices:
            submitted: list[int] = []
            completed: set[int] = set()
            try:
                for index, result in _create_parallel(self.n_jobs)(self._generate_calls(indices, submitted)):
                    completed.add(index)
                    yield index, result
                return
            except Exception as error:
                if not _is_worker_terminated(error):
                    raise
            if is_single_task:
                yield indices[0], self.build_task(indices[0]).build_failure_result(PmmError(_WORKER_DIED_MESSAGE))
                return
            submitted_count = max(len(submitted), 1)
            unfinished, indices = (
                [index for index in indices[:submitted_count] if index not in completed],
                indices[submitted_count:],
            )
            yield from self.run_tasks(unfinished[: len(unfinished) // 2])
            yield from self.run_tasks(unfinished[len(unfinished) // 2 :])

    def _generate_calls(self, indices: Sequence[int], submitted: list[int]) -> Iterator[Any]:
        from joblib import delayed

        for index in indices:
            submitted.append(index)
            yield delayed(_run_task)(index, self.build_task(index), self.temporary_directory)


def _run_task(index: int, task: Task, temporary_directory: Path | None) -> tuple[int, Estimates]:
    with use_parent_directory(temporary_directory):
        return index, task.run()


def _create_parallel(n_jobs: int | None) -> Any:
    from joblib import Parallel, effective_n_jobs
    from joblib.parallel import MultiprocessingBackend, get_active_backend

    backend = get_active_backend()[0]
    if isinstance(backend, MultiprocessingBackend):
        # This backend hangs if a worker dies and cannot stream results, so use loky, which is also process-based.
        return Parallel(effective_n_jobs(n_jobs), backend="loky", return_as="generator_unordered")
    supports_generator = backend.supports_return_generator
    return Parallel(n_jobs, return_as="generator_unordered" if supports_generator else "list")


def _is_worker_terminated(error: Exception) -> bool:
    # Compare class names, because loky's module is private and Dask is optional.
    return type(error).__name__ in ("TerminatedWorkerError", "KilledWorker")
