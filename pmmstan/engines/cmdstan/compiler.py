"""Compilation of Stan source code to an executable, cached by content."""

import json
import re
import shutil
from pathlib import Path

from filelock import FileLock

from pmmstan.cache import compute_digest, get_cache_directory, write_atomically
from pmmstan.engines.cmdstan.toolchain import EXECUTABLE_SUFFIX, Toolchain, ensure_toolchain, find_toolchain
from pmmstan.engines.interface import ToolchainError
from pmmstan.engines.processes import Job, JobFailedError, run_jobs
from pmmstan.engines.temporary_directories import create_temporary_directory
from pmmstan.errors import StanError
from pmmstan.progress import show_progress

# Files with the same content share an executable, so every source file is compiled under this name.
SOURCE_FILENAME = "model.stan"
STANC_OPTIONS = ("--O1",)
MANIFEST_FILENAME = "manifest.json"


def check_syntax(code: str, display_path: str | None = None, *options: str) -> str:
    """Return stanc's warnings for `code`. Raise a `StanError` that cites `display_path` if it is invalid."""
    with create_temporary_directory() as directory:
        return _run_stanc(ensure_toolchain(), directory, code, display_path, *options)


def is_compiled(code: str) -> bool:
    """Return whether `code` can run without a download or a build."""
    installation = find_toolchain()
    return installation is not None and _is_intact(_get_executable_path(installation, code))


def compile_program(code: str, display_path: str | None = None) -> Path:
    """Return the program's executable, building it unless an intact one is in the cache."""
    installation = ensure_toolchain()
    executable = _get_executable_path(installation, code)
    if _is_intact(executable):
        return executable
    try:
        executable.parent.mkdir(parents=True, exist_ok=True)
        with show_progress("Compiling the Stan program (once)"), FileLock(executable.with_name("build.lock")):
            if not _is_intact(executable):
                _store_executable(executable, _build_executable(installation, code, display_path), code)
    except OSError as error:
        raise ToolchainError(
            f"A compiled program cannot be stored in {str(get_cache_directory())!r} ({error}). "
            "Set PMMSTAN_CACHE to a writable directory with free space."
        ) from error
    return executable


def _get_executable_path(installation: Toolchain, code: str) -> Path:
    key = compute_digest(code, *STANC_OPTIONS, installation.version, str(installation.cmdstan))
    return get_cache_directory() / "programs" / key / f"model{EXECUTABLE_SUFFIX}"


def _is_intact(executable: Path) -> bool:
    """Return whether `executable` exists and has the size that its manifest records."""
    try:
        return json.loads(executable.with_name(MANIFEST_FILENAME).read_bytes())["size"] == executable.stat().st_size
    except OSError, ValueError:
        return False


def _store_executable(executable: Path, binary: bytes, code: str) -> None:
    write_atomically(executable.with_name(SOURCE_FILENAME), code.encode())
    write_atomically(executable, binary, mode=0o777)
    # Write the manifest last, since it marks the executable as complete.
    write_atomically(executable.with_name(MANIFEST_FILENAME), json.dumps({"size": len(binary)}).encode())


def _build_executable(installation: Toolchain, code: str, display_path: str | None) -> bytes:
    # Build outside the cache, whose path may contain characters that make cannot handle.
    with create_temporary_directory() as directory:
        if re.search(r"\s", str(directory)):
            raise ToolchainError(
                f"Stan cannot build in {str(directory.parent)!r}: its makefiles allow no whitespace in a path. "
                "Set TMPDIR to a directory whose path has none."
            )
        _run_stanc(installation, directory, code, display_path, *STANC_OPTIONS, "--o=model.hpp")
        # Without the Stan source file, make skips its dependency scan of all of Stan's headers.
        (directory / SOURCE_FILENAME).unlink()
        target = directory / f"model{EXECUTABLE_SUFFIX}"
        env = installation.build_environment() | {"TMPDIR": str(directory)}
        make = env.get("MAKE", "make")
        try:
            # Windows would search for make in this process's PATH instead of the child's.
            run_jobs(
                Job(
                    [shutil.which(make, path=env["PATH"]) or make, target.as_posix()],
                    directory / "log",
                    installation.cmdstan,
                    env,
                )
            )
        except JobFailedError as failure:
            raise ToolchainError(
                f"The C++ build failed in {installation.cmdstan}:\n{failure.output[-4000:]}\n"
                "It needs a working C++ compiler and about 2 GB of memory."
            ) from None
        return target.read_bytes()


def _run_stanc(installation: Toolchain, directory: Path, code: str, display_path: str | None, *options: str) -> str:
    (directory / SOURCE_FILENAME).write_bytes(code.encode())
    job = Job([installation.stanc, *options, SOURCE_FILENAME], directory / "log", env=installation.build_environment())
    quoted_path = f"'{display_path or SOURCE_FILENAME}'"
    try:
        run_jobs(job)
    except JobFailedError as failure:
        message = failure.output.replace(f"'{SOURCE_FILENAME}'", quoted_path)
        raise StanError(f"Stan cannot read {quoted_path}:\n{message}") from None
    return job.read_output().strip().replace(f"'{SOURCE_FILENAME}'", quoted_path)
