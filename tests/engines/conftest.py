"""One small program, compiled once, serves the tests of the engines."""

from pathlib import Path

import pytest

from pmmstan.engines.cmdstan.compiler import compile_program
from pmmstan.engines.selection import Runner


@pytest.fixture(scope="session")
def code():
    return Path(__file__).with_name("regression.stan").read_text()


@pytest.fixture(scope="session")
def executable(code):
    return compile_program(code)


@pytest.fixture(scope="session", params=["embedded", "child", pytest.param("cmdstan", marks=pytest.mark.cmdstan)])
def engine(request, code):
    """The embedded engine runs a user's own program in a child process."""
    return Runner(code, "embedded", "mine.stan") if request.param == "child" else Runner(code, request.param)


@pytest.fixture(scope="session")
def cmdstan(code):
    return Runner(code, "cmdstan")


@pytest.fixture
def no_cmdstan(monkeypatch, tmp_path):
    """A machine with no CmdStan of the user's own; gives the empty folder where pmmstan would install."""
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("PMMSTAN_TOOLCHAIN", str(tmp_path / "toolchain"))
    monkeypatch.delenv("CMDSTAN", raising=False)
    monkeypatch.delenv("PMMSTAN_NO_INSTALL", raising=False)
    return tmp_path / "toolchain"
