"""The cache directory, and memoization of computed values in memory and on disk."""

import contextlib
import functools
import hashlib
import os
import pickle
import uuid
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from typing import Any

from platformdirs import user_cache_path

_memory_cache: dict[tuple[str, str], Any] = {}


def get_cache_directory() -> Path:
    """Return the directory of compiled programs and derivations. `PMMSTAN_CACHE` overrides the default."""
    return Path(os.environ.get("PMMSTAN_CACHE") or user_cache_path("pmmstan")).expanduser().absolute()


def compute_digest(*parts: str) -> str:
    """Return a hash of `parts` for use as a file name."""
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:24]


def write_atomically(path: Path, content: bytes, mode: int = 0o666, *, preserve_permissions: bool = False) -> None:
    """Write `content` to `path` so that other processes never see a partial file.

    The umask applies to `mode`. With `preserve_permissions`, an existing file's mode and group are used instead.
    """
    old_stat = path.stat() if preserve_permissions and path.exists() else None
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f"{path.name}.{uuid.uuid4().hex}.partial")
    try:
        temporary_path.touch(old_stat.st_mode & 0o777 | 0o200 if old_stat else mode)
        temporary_path.write_bytes(content)
        if old_stat:
            # Some file systems support neither call, and chown requires membership of the group.
            with contextlib.suppress(OSError, AttributeError):
                os.chown(temporary_path, -1, old_stat.st_gid)
            with contextlib.suppress(OSError):
                temporary_path.chmod(old_stat.st_mode & 0o777)
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def get_or_compute[T](kind: str, key: str, compute: Callable[[], T]) -> T:
    """Return the value that any process has cached for `kind` and `key`, or else cache and return `compute()`."""
    if (kind, key) not in _memory_cache:
        path = get_cache_directory() / kind / f"{compute_digest(key, _fingerprint())}.pickle"
        _memory_cache[kind, key] = _load_or_compute(path, compute)
    return _memory_cache[kind, key]


def _load_or_compute[T](path: Path, compute: Callable[[], T]) -> T:
    # A corrupt pickle can raise almost any exception or load as a wrong value, so verify the checksum.
    with contextlib.suppress(Exception):
        entry = path.read_bytes()
        checksum, content = entry[:32], entry[32:]
        if hashlib.sha256(content).digest() == checksum:
            return pickle.loads(content)
    value = compute()
    # If the cache is read-only or full, or the value cannot be pickled, it is recomputed next time.
    with contextlib.suppress(OSError, pickle.PicklingError, AttributeError, TypeError):
        content = pickle.dumps(value)
        write_atomically(path, hashlib.sha256(content).digest() + content)
    return value


@functools.cache
def _fingerprint() -> str:
    """Return a hash of the package's source and SymPy's version, since either can change a derivation."""
    package_directory = Path(__file__).parent
    source_hash = hashlib.sha256()
    for file in sorted(package_directory.rglob("*.py")):
        source_hash.update(file.read_bytes())
    return compute_digest(source_hash.hexdigest(), version("sympy"))
