"""Finding CmdStan and its C++ compiler, or installing them."""

import os
import re
import sys
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock
from platformdirs import user_cache_path

from pmmstan.engines.interface import ToolchainError
from pmmstan.engines.processes import Job, JobFailedError, run_jobs
from pmmstan.engines.temporary_directories import create_temporary_directory
from pmmstan.progress import ProgressBar, show_progress

MIN_CMDSTAN_VERSION = "2.39"
EXECUTABLE_SUFFIX = ".exe" if os.name == "nt" else ""
_CMDSTAN_HINT = f"set CMDSTAN to the directory of a built CmdStan, {MIN_CMDSTAN_VERSION} or later"
# Where conda-forge puts programs: on Linux and macOS in the first, and on Windows in the others.
_CONDA_BIN_DIRECTORIES = ("bin", "Library/bin", "Library/usr/bin", "Library/mingw-w64/bin")
_CONDA_COMPILER_PATTERNS = ("*-conda-linux-gnu-c++", "*-apple-darwin*-clang++", "*-w64-mingw32-g++.exe")


@dataclass(frozen=True)
class Toolchain:
    """A built CmdStan installation of at least MIN_CMDSTAN_VERSION."""

    cmdstan: Path
    version: str

    @property
    def stanc(self) -> Path:
        """The path of the Stan-to-C++ compiler."""
        return self.cmdstan / "bin" / f"stanc{EXECUTABLE_SUFFIX}"

    def build_environment(self) -> dict[str, str]:
        """Return the environment variables for building a program with `make` and for running it."""
        # Do not inherit the flags of a `make` that started this Python process.
        env = {name: value for name, value in os.environ.items() if name not in ("MAKEFLAGS", "MFLAGS")}
        # On Windows an executable finds tbb.dll only through PATH.
        directories = [self.cmdstan / "stan" / "lib" / "stan_math" / "lib" / "tbb"]
        for prefix in self.cmdstan.parents[1:3]:
            if (prefix / "conda-meta").is_dir():
                directories += [prefix / name for name in _CONDA_BIN_DIRECTORIES]
        directories = [directory for directory in directories if directory.is_dir()]
        env["PATH"] = os.pathsep.join([*map(str, directories), env.get("PATH", os.defpath)])
        # conda's CmdStan links only with the compiler of the same environment.
        for compiler in (
            file
            for directory in directories
            for pattern in _CONDA_COMPILER_PATTERNS
            for file in directory.glob(pattern)
        ):
            env["CXX"] = compiler.name
        return env


def ensure_toolchain() -> Toolchain:
    """Return the user's CmdStan if there is one, and otherwise pmmstan's, which is installed on first use."""
    return find_toolchain() or _install_toolchain(get_toolchain_directory())


def find_toolchain() -> Toolchain | None:
    """Return the first CmdStan found in `CMDSTAN`, ~/.cmdstan or pmmstan's toolchain directory, or None."""
    if configured_path := os.environ.get("CMDSTAN"):
        if candidate := _load_toolchain(Path(configured_path).expanduser()):
            return candidate
        raise ToolchainError(
            f"CMDSTAN is {configured_path!r}, which contains no built CmdStan of version "
            f"{MIN_CMDSTAN_VERSION} or later. "
            "Point it at one, or unset it to let pmmstan install its own."
        )
    return _find_cmdstanpy_toolchain() or _find_installed_toolchain(get_toolchain_directory())


def get_toolchain_directory() -> Path:
    """Return the directory in which pmmstan installs CmdStan. `PMMSTAN_TOOLCHAIN` overrides the default."""
    configured_path = os.environ.get("PMMSTAN_TOOLCHAIN") or user_cache_path("pmmstan-toolchain")
    return Path(configured_path).expanduser().resolve()


def _load_toolchain(cmdstan: Path) -> Toolchain | None:
    """Return the toolchain in the directory `cmdstan`, or None if it is missing, unbuilt or too old."""
    try:
        makefile = (cmdstan / "makefile").read_text("utf-8")
    except OSError:
        return None
    version = re.search(r"CMDSTAN_VERSION := (\S+)", makefile)
    if version is None or _parse_version(version[1]) < _parse_version(MIN_CMDSTAN_VERSION):
        return None
    candidate = Toolchain(cmdstan.resolve(), version[1])
    return candidate if candidate.stanc.exists() else None


def _parse_version(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:3]]


def _find_cmdstanpy_toolchain() -> Toolchain | None:
    # cmdstanpy.cmdstan_path() would set CMDSTAN for the whole process, even to a version that is too old.
    candidates = filter(None, map(_load_toolchain, Path("~/.cmdstan").expanduser().glob("cmdstan-*")))
    return max(candidates, key=lambda candidate: _parse_version(candidate.version), default=None)


def _get_conda_prefix(directory: Path) -> Path:
    # Reinstalling deletes the prefix, so use a subdirectory: the user's directory may contain other files.
    return directory / "pmmstan-env"


def _find_installed_toolchain(directory: Path) -> Toolchain | None:
    prefix = _get_conda_prefix(directory)
    candidates = (_load_toolchain(prefix / name / "cmdstan") for name in _CONDA_BIN_DIRECTORIES)
    return next(filter(None, candidates), None) if (prefix / "complete").exists() else None


def _install_toolchain(directory: Path) -> Toolchain:
    if os.environ.get("PMMSTAN_NO_INSTALL", "") not in ("", "0"):
        raise ToolchainError(
            "No CmdStan was found, and PMMSTAN_NO_INSTALL forbids installing one. "
            f"Unset it and run `pmmstan install-stan`, or {_CMDSTAN_HINT}."
        )
    if re.search(r"\s", str(directory)):
        raise ToolchainError(
            f"Stan cannot be installed in {str(directory)!r}: its makefiles allow no whitespace in a path. "
            "Set PMMSTAN_TOOLCHAIN to a directory whose path has none."
        )
    try:
        directory.mkdir(parents=True, exist_ok=True)
        with show_progress("Installing Stan", total=100) as bar, FileLock(directory / "install.lock"):
            if _find_installed_toolchain(directory) is None:
                _download_packages(_get_conda_prefix(directory), bar)
    except OSError as error:
        raise ToolchainError(
            f"Stan cannot be installed in {str(directory)!r} ({error.strerror}). "
            "Set PMMSTAN_TOOLCHAIN to a writable directory with 1 GB free."
        ) from error
    if installation := _find_installed_toolchain(directory):
        return installation
    raise ToolchainError(f"The packages installed in {str(directory)!r} contain no usable CmdStan; {_CMDSTAN_HINT}.")


def _download_packages(prefix: Path, bar: ProgressBar) -> None:
    mirror = os.environ.get("PMMSTAN_CONDA_MIRROR")
    source = "PMMSTAN_CONDA_MIRROR" if mirror else "conda-forge"  # a mirror's URL may contain a token
    bar.write(
        f"Downloading CmdStan and a C++ compiler from {source}, once (about 210 MB; 1 GB on disk), "
        f"into {prefix.parent}",
        file=sys.stderr,
    )
    (prefix / "complete").unlink(missing_ok=True)
    script = Path(__file__).with_name("installer.py")
    with create_temporary_directory() as temporary_directory:
        # -P keeps the script's directory off sys.path, where its files would shadow other modules.
        job = Job(
            [sys.executable, "-P", script, prefix, mirror or source, f"cmdstan>={MIN_CMDSTAN_VERSION},<3"],
            temporary_directory / "log",
        )
        try:
            run_jobs(job, on_poll=lambda: bar.update(_parse_download_percent(job) - bar.n))
        except JobFailedError as failure:
            reason = re.sub(r"progress \d+\n", "", failure.output)
            raise ToolchainError(
                f"Could not install CmdStan from {source}:\n{reason}\n"
                f"Run `pmmstan install-stan` when the network is reachable, set PMMSTAN_CONDA_MIRROR to a "
                f"mirror of conda-forge, or {_CMDSTAN_HINT}."
            ) from None
    (prefix / "complete").touch()


def _parse_download_percent(job: Job) -> int:
    return max(map(int, re.findall(r"progress (\d+)", job.read_output())), default=0)
