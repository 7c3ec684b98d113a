"""The array type, cache-sized chunks for large computations, and a low-discrepancy sequence."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

type Array = NDArray[Any]

CHUNK_ELEMENT_COUNT = 2**17


def split_into_chunks(
    item_count: int, elements_per_item: int, max_elements: int = CHUNK_ELEMENT_COUNT
) -> Iterator[slice]:
    """Cover `item_count` items with slices of about `max_elements` array elements, equal in size to balance threads."""
    chunk_count = math.ceil(item_count / max(1, max_elements // max(1, elements_per_item)))
    chunk_size = math.ceil(item_count / chunk_count) if chunk_count else 1
    return (slice(start, min(start + chunk_size, item_count)) for start in range(0, item_count, chunk_size))


def generate_golden_sequence(length: int) -> Array:
    """Return the golden-ratio sequence, any contiguous part of which covers the unit interval evenly."""
    return (0.5 + np.arange(length) * (np.sqrt(5) - 1) / 2) % 1
