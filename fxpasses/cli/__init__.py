"""The `fxpasses` command."""

from fxpasses.cli.commands import main

__all__ = ["main"]
