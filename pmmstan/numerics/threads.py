"""A thread pool for large loops, and a limit of one thread for BLAS."""

import os
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cache
from typing import Any

import numpy as np
from threadpoolctl import ThreadpoolController

# Once glibc has freed a block this large, it reuses smaller ones, which avoids page faults for temporary arrays.
np.empty(2**22 - 2**10)

_get_controller = cache(ThreadpoolController)


class ReferenceCountedContext:
    """A process-wide context that the first thread to enter opens, and the last thread to exit closes."""

    def __init__(self, context_factory: Callable[[], AbstractContextManager[Any]]) -> None:
        self.context_factory, self.lock, self.exit_stack, self.reference_count = (
            context_factory,
            threading.Lock(),
            ExitStack(),
            0,
        )

    def __enter__(self) -> None:
        with self.lock:
            if not self.reference_count:
                self.exit_stack.enter_context(self.context_factory())
            self.reference_count += 1

    def __exit__(self, *exc_info: object) -> None:
        with self.lock:
            self.reference_count -= 1
            if not self.reference_count:
                self.exit_stack.close()


# Idle BLAS threads spin on the cores that Stan needs, and their number changes the rounding.
_single_blas_thread = ReferenceCountedContext(lambda: _get_controller().limit(limits=1, user_api="blas"))


@contextmanager
def configure_numerics() -> Iterator[None]:
    """Limit BLAS to one thread, and suppress the floating-point warnings that are expected far in the tails."""
    with np.errstate(all="ignore"), _single_blas_thread:
        yield


def map_in_threads[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], warm_up: bool
) -> Iterator[Result]:
    """Map `function` over `items` in parallel. With `warm_up`, the first item runs alone to fill shared caches."""
    items = list(items)
    serial_count = int(warm_up or len(items) == 1)
    yield from map(function, items[:serial_count])
    if items[serial_count:]:
        pool = ThreadPoolExecutor(min(os.process_cpu_count() or 1, 8), initializer=np.seterr, initargs=("ignore",))
        try:
            yield from pool.map(function, items[serial_count:])
        finally:
            pool.shutdown(cancel_futures=True)
