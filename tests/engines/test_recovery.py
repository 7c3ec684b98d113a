"""Unmocked installs and builds under concurrency, SIGINT and SIGKILL."""

import os
import signal
import socketserver
import subprocess
import sys
import threading
import time

import psutil
import pytest

from pmmstan.engines.cmdstan.toolchain import ensure_toolchain
from pmmstan.errors import StanError

pytestmark = [pytest.mark.slow, pytest.mark.cmdstan]

INSTALL_SCRIPT = "from pmmstan.cli import main; main(['install-stan'])"
FIT_SCRIPT = """
import signal
import pmmstan as pmm
signal.signal(signal.SIGINT, signal.default_int_handler)
fit = pmm.Model("failed ~ temperature", family="bernoulli").fit(pmm.datasets.orings(), seed={seed}, engine="cmdstan")
print(*fit.predict({{"temperature": [70]}}).loc[0, ["mean", "mcse"]])
"""


def start_fit(seed=1):
    return start_script(FIT_SCRIPT.format(seed=seed))


def assert_expected_mean(stdout, stderr):
    assert stdout, stderr
    mean, mcse = map(float, stdout.split())
    assert mean == pytest.approx(0.22966, abs=4 * mcse + 1e-5)


def start_script(script):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return psutil.Popen([sys.executable, "-c", script], start_new_session=True, **pipes)


def wait_until(condition, process):
    while not condition():
        assert process.poll() is None, process.communicate()
        time.sleep(0.02)


@pytest.fixture
def temporary_directory(monkeypatch, tmp_path):
    """Use an empty cache whose path has a space and a non-ASCII character. Return the empty TMPDIR directory."""
    monkeypatch.setenv("PMMSTAN_CACHE", str(tmp_path / "my caché"))
    monkeypatch.setenv("TMPDIR", str(tmp_path / "scratch"))
    (tmp_path / "scratch").mkdir()
    return tmp_path / "scratch"


@pytest.mark.network
@pytest.mark.parametrize("kill", [os.killpg, os.kill], ids=["with its child", "parent alone"])
def test_a_killed_install_is_repaired(no_cmdstan, temporary_directory, kill):
    no_cmdstan.mkdir()
    (no_cmdstan / "notes.txt").write_text("mine")
    killed_process = start_script(INSTALL_SCRIPT)
    wait_until(lambda: any(no_cmdstan.glob("*/lib/*")), killed_process)
    kill(killed_process.pid, signal.SIGKILL)
    killed_process.communicate()

    processes = [start_script(INSTALL_SCRIPT) for _ in range(2)]
    outputs = [process.communicate() for process in processes]
    assert all("is ready" in stdout for stdout, _ in outputs), outputs
    assert sum("Downloading CmdStan" in stderr for _, stderr in outputs) == 1
    assert (no_cmdstan / "notes.txt").read_text() == "mine"
    if kill is os.killpg:  # both cases produce the same install, so compile (almost 1 minute) in only one
        assert_expected_mean(*start_fit().communicate())


def test_network_failure_error_suggests_remedy(no_cmdstan, monkeypatch):
    with socketserver.TCPServer(("127.0.0.1", 0), socketserver.BaseRequestHandler) as disconnecting_server:
        threading.Thread(target=disconnecting_server.serve_forever, daemon=True).start()
        for name in ("HTTPS_PROXY", "https_proxy"):
            monkeypatch.setenv(name, f"http://127.0.0.1:{disconnecting_server.server_address[1]}")
        try:
            with pytest.raises(StanError, match=r"pmmstan install-stan.*set CMDSTAN"):
                ensure_toolchain()
        finally:
            disconnecting_server.shutdown()


def test_interrupted_build_leaves_no_process_or_directory(temporary_directory):
    process = start_fit()
    wait_until(lambda: any(temporary_directory.glob("*/*.s")), process)
    child_processes = process.children(recursive=True)
    process.send_signal(signal.SIGINT)
    assert "KeyboardInterrupt" in process.communicate()[1]
    _, remaining_processes = psutil.wait_procs(child_processes, timeout=5)
    assert [child for child in remaining_processes if child.status() != psutil.STATUS_ZOMBIE] == []
    assert list(temporary_directory.iterdir()) == []


def test_eight_processes_compile_once_after_a_killed_build(temporary_directory, tmp_path, monkeypatch):
    monkeypatch.setenv("CMDSTAN", str(ensure_toolchain().cmdstan))
    killed_process = start_fit()
    wait_until(lambda: any(temporary_directory.glob("*/*.s")), killed_process)
    os.killpg(killed_process.pid, signal.SIGKILL)
    killed_process.communicate()

    make_wrapper = tmp_path / "counted-make"
    make_wrapper.write_text(f'#!/bin/sh\necho build >> "{tmp_path}/builds"\nexec make "$@"\n')
    make_wrapper.chmod(0o755)
    monkeypatch.setenv("MAKE", str(make_wrapper))
    outputs = [process.communicate() for process in [start_fit(seed=10 * (k % 4)) for k in range(8)]]
    for output in outputs:
        assert_expected_mean(*output)
    results = [stdout for stdout, _ in outputs]
    assert results[:4] == results[4:] and len(set(results)) == 4, "each seed has its own draws"
    assert (tmp_path / "builds").read_text() == "build\n"
