"""The `pmmstan` command."""

import argparse
import importlib
import sys
from collections.abc import Sequence

from pmmstan.engines.cmdstan.toolchain import ensure_toolchain
from pmmstan.errors import PmmError


def install_stan() -> None:
    """Find CmdStan, or install it with a compiler. Only some programs need it."""
    installation = ensure_toolchain()
    print(f"CmdStan {installation.version} is ready in {installation.cmdstan}")


def run_demo() -> None:
    """Fit real data under each prior and print the predictive means."""
    importlib.import_module("pmmstan.demo").main()


def main(argv: Sequence[str] | None = None) -> None:
    """Run one subcommand. A `PmmError` is printed without a traceback, and the exit status is 1."""
    parser = argparse.ArgumentParser(prog="pmmstan", description="Moment matching priors on Stan.")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, action in {"install-stan": install_stan, "demo": run_demo}.items():
        commands.add_parser(name, help=action.__doc__, description=action.__doc__).set_defaults(action=action)
    try:
        parser.parse_args(argv).action()
    except PmmError as error:
        print(f"pmmstan: {error}", file=sys.stderr)
        sys.exit(1)
