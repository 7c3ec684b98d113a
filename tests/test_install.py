"""The README's commands install the package outside the checkout, and its examples then run."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from packaging.version import Version

import pmmstan as pmm

ROOT = Path(__file__).parents[1]
README = (ROOT / "README.md").read_text()


def find_blocks(language):
    return re.findall(rf"^```{language}\n(.*?)^```", README, re.DOTALL | re.MULTILINE)


def run_shell(script, directory):
    result = subprocess.run(["bash", "-ec", script], cwd=directory, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.mark.network
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_readme_installs_and_runs(source, tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    monkeypatch.setenv("PIP_NO_COMPILE", "0")  # pip reads this as --no-compile, which halves the time
    package = f"git+file://{ROOT}"
    if source == "wheel":
        subprocess.run([sys.executable, "-m", "build", "--wheel", "--outdir", tmp_path, ROOT], check=True)
        (package,) = tmp_path.glob("*.whl")
    commands = find_blocks("sh")[0]
    assert "pip install . " in commands
    (tmp_path / "examples.py").write_text("".join(find_blocks("python")))
    script = commands.replace("pip install . ", f"pip install {package} ")
    output = run_shell(f"{script}pip list --format json > packages.json\npython examples.py\npmmstan demo", tmp_path)
    assert "0.2300" in output and (tmp_path / "risk.png").exists()
    versions = {
        entry["name"]: Version(entry["version"]) for entry in json.loads((tmp_path / "packages.json").read_text())
    }
    assert [name for name, version in versions.items() if version.is_prerelease] == []


def run_make(directory, *arguments):
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("MAKE", "MFLAGS"))}
    command = ["make", "--no-print-directory", "--dry-run", "demo", f"VENV={directory}", *arguments]
    return subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)


def test_make_reports_a_missing_interpreter_in_one_line(tmp_path):
    result = run_make(tmp_path, "PYTHON=missing-python")
    (line,) = result.stderr.splitlines()
    assert result.returncode != 0 and "'missing-python'" in line and "3.14" in line


@pytest.mark.parametrize(("version", "is_rebuilt"), [("3.14", False), ("3.15", True)])
def test_make_rebuilds_only_an_environment_of_another_version(version, is_rebuilt, tmp_path):
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin" / "python").write_text(f"#!/bin/sh\necho {version}\n")
    (tmp_path / "bin" / "python").chmod(0o755)
    for name in ("pyvenv.cfg", ".run"):
        (tmp_path / name).touch()
    commands = run_make(tmp_path, f"PYTHON={sys.executable}").stdout
    assert ("venv --clear" in commands, "pip install" in commands) == (is_rebuilt, is_rebuilt)


def test_version_matches_changelog_citation_and_generated_code():
    assert re.findall(r"^## (\S+)", (ROOT / "CHANGELOG.md").read_text(), re.MULTILINE)[0] == pmm.__version__
    assert f"\nversion: {pmm.__version__}\n" in (ROOT / "CITATION.cff").read_text()
    assert f"// Written by pmmstan {pmm.__version__}." in pmm.Model("y ~ x", family="poisson").stan_code
