"""Settings that every test shares."""

import os

import pytest

# tqdm reads these when it is imported, and child processes inherit them. The progress tests need its defaults.
for name in [name for name in os.environ if name.startswith("TQDM_")]:
    del os.environ[name]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """Fail a test that runs stanc or a compiled program without the `cmdstan` marker."""
    from pmmstan.engines.cmdstan import compiler, engine

    is_allowed = item.get_closest_marker("cmdstan") or "no_cmdstan" in getattr(item, "fixturenames", ())
    with pytest.MonkeyPatch.context() as patch:
        for module in () if is_allowed else (compiler, engine):
            patch.setattr(module, "ensure_toolchain", lambda: pytest.fail("This test needs the marker `cmdstan`."))
        return (yield)
