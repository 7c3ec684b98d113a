import os
from pathlib import Path

import pytest

from pmmstan.cli import main
from pmmstan.engines.cmdstan.toolchain import ensure_toolchain, get_toolchain_directory
from pmmstan.errors import StanError


def create_mock_cmdstan(directory, version):
    (directory / "bin").mkdir(parents=True)
    (directory / "bin" / "stanc").touch()
    (directory / "makefile").write_text(f"CMDSTAN_VERSION := {version}\n")
    return directory


def test_cmdstan_variable_overrides_newest_version_in_default_directory(no_cmdstan, tmp_path, monkeypatch):
    for version in ("2.9.0", "2.39.0", "2.40.1"):
        create_mock_cmdstan(tmp_path / "home" / ".cmdstan" / f"cmdstan-{version}", version)
    assert ensure_toolchain().version == "2.40.1"
    monkeypatch.setenv("CMDSTAN", str(create_mock_cmdstan(tmp_path / "chosen", "2.39.0")))
    assert ensure_toolchain().cmdstan == tmp_path / "chosen"


def test_unsupported_cmdstan_version_is_rejected(no_cmdstan, tmp_path, monkeypatch):
    monkeypatch.setenv("CMDSTAN", str(create_mock_cmdstan(tmp_path / "old", "2.38.0")))
    with pytest.raises(StanError, match=r"CMDSTAN is .*old.*2\.39 or later"):
        ensure_toolchain()


def test_install_command_reports_that_installation_is_disabled(no_cmdstan, monkeypatch, capsys):
    monkeypatch.setenv("PMMSTAN_NO_INSTALL", "1")
    with pytest.raises(SystemExit) as exc_info:
        main(["install-stan"])
    assert exc_info.value.code == 1
    assert "PMMSTAN_NO_INSTALL" in capsys.readouterr().err
    assert not no_cmdstan.exists()


@pytest.mark.cmdstan
def test_install_command_prints_cmdstan_path(capsys):
    main(["install-stan"])
    assert str(ensure_toolchain().cmdstan) in capsys.readouterr().out


def test_toolchain_path_with_whitespace_is_rejected(no_cmdstan, tmp_path, monkeypatch):
    monkeypatch.setenv("PMMSTAN_TOOLCHAIN", str(tmp_path / "my tools"))
    with pytest.raises(StanError, match=r"whitespace.*PMMSTAN_TOOLCHAIN"):
        ensure_toolchain()


def test_toolchain_directory_is_independent_of_cache_directory(tmp_path, monkeypatch):
    original_directory = get_toolchain_directory()
    monkeypatch.setenv("PMMSTAN_CACHE", str(tmp_path))
    assert get_toolchain_directory() == original_directory


@pytest.mark.parametrize(
    ("cmdstan", "tool_directories", "compiler"),
    [
        ("bin/cmdstan", ["bin"], "bin/arm64-apple-darwin20.0.0-clang++"),
        ("Library/bin/cmdstan", ["Library/bin", "Library/usr/bin"], "Library/bin/x86_64-w64-mingw32-g++.exe"),
    ],
    ids=["macOS", "Windows"],
)
def test_conda_directory_layouts_are_supported(no_cmdstan, cmdstan, tool_directories, compiler):
    prefix = no_cmdstan / "pmmstan-env"
    create_mock_cmdstan(prefix / cmdstan, "2.39.0")
    for directory in ("conda-meta", *tool_directories):
        (prefix / directory).mkdir(parents=True, exist_ok=True)
    for file in ("complete", compiler):
        (prefix / file).touch()
    environment = ensure_toolchain().build_environment()
    assert environment["PATH"].split(os.pathsep)[: len(tool_directories)] == [
        str(prefix / directory) for directory in tool_directories
    ]
    assert environment["CXX"] == Path(compiler).name


def test_download_uses_configured_mirror(no_cmdstan, tmp_path, monkeypatch):
    (tmp_path / "mirror" / "noarch").mkdir(parents=True)
    (tmp_path / "mirror" / "noarch" / "repodata.json").write_text('{"packages": {}}')
    monkeypatch.setenv("PMMSTAN_CONDA_MIRROR", (tmp_path / "mirror").as_uri())
    with pytest.raises(StanError, match=r"(?s)from PMMSTAN_CONDA_MIRROR.*No candidates.*cmdstan"):
        ensure_toolchain()
