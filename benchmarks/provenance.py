"""Identifies the source code that produced a result."""

import hashlib
import subprocess
from pathlib import Path

from benchmarks.suite import ROOT, Suite


def list_source_paths(suite: Suite) -> list[Path]:
    return [ROOT / "pmmstan", *map(Path, suite.source_paths)]


def compute_source_hash(suite: Suite) -> str:
    """Hash file contents. A commit ID would also change with the docs and the results, and miss uncommitted edits."""
    digest = hashlib.sha256()
    for source_path in list_source_paths(suite):
        for path in sorted(source_path.rglob("*")) if source_path.is_dir() else [source_path]:
            relative_path = path.relative_to(source_path.parent)
            if path.is_file() and not any(part.startswith((".", "__pycache__")) for part in relative_path.parts):
                digest.update(relative_path.as_posix().encode() + hashlib.sha256(path.read_bytes()).digest())
    return digest.hexdigest()[:16]


def get_commit(suite: Suite) -> str:
    """Return the ID of HEAD, with the suffix `-dirty` if the source of `suite` has uncommitted changes."""
    paths = [path for path in list_source_paths(suite) if path.is_relative_to(ROOT)]
    try:
        commit, changes = (
            subprocess.check_output(["git", *arguments], cwd=ROOT, text=True, stderr=subprocess.DEVNULL).strip()
            for arguments in (["rev-parse", "--short", "HEAD"], ["status", "--porcelain", "--", *paths])
        )
    except OSError, subprocess.CalledProcessError:
        return "unknown"  # not a Git checkout
    return f"{commit}-dirty" if changes else commit
