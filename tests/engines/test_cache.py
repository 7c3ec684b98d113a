import subprocess
import sys

import pytest

from pmmstan import cache


@pytest.fixture(autouse=True)
def empty_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("PMMSTAN_CACHE", str(tmp_path / "my caché"))
    monkeypatch.setattr(cache, "_memory_cache", {})


def get_or_compute_from_disk(default):
    cache._memory_cache.clear()
    return cache.get_or_compute("kind", "key", lambda: default)


def test_disk_cache_is_shared_between_processes():
    assert cache.get_or_compute("kind", "key", lambda: [1, 2]) == [1, 2]
    script = "from pmmstan.cache import get_or_compute; print(get_or_compute('kind', 'key', list))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[1, 2]\n"


def test_entries_are_distinct_by_kind_and_key():
    assert cache.get_or_compute("a", "x", lambda: 1) == 1
    assert cache.get_or_compute("a", "y", lambda: 2) == 2
    assert cache.get_or_compute("b", "x", lambda: 3) == 3
    assert cache.get_or_compute("a", "x", lambda: 4) == 1


def test_source_change_invalidates_entries(monkeypatch):
    get_or_compute_from_disk("old")
    monkeypatch.setattr(cache, "_fingerprint", lambda: "edited")
    assert get_or_compute_from_disk("new") == "new"


@pytest.mark.parametrize("corrupt_bytes", [lambda b: b"", lambda b: b[:-3], lambda b: b.replace(b"old", b"odd")])
def test_corrupt_entry_is_replaced(corrupt_bytes):
    get_or_compute_from_disk("old")
    (entry,) = (cache.get_cache_directory() / "kind").iterdir()
    entry.write_bytes(corrupt_bytes(entry.read_bytes()))
    assert get_or_compute_from_disk("new") == "new"
    assert get_or_compute_from_disk("newer") == "new"


def test_unwritable_cache_falls_back_to_memory():
    cache.get_cache_directory().write_text("a file is in the way")
    assert cache.get_or_compute("kind", "key", lambda: 1) == 1
    assert cache.get_or_compute("kind", "key", lambda: 2) == 1
