"""The command line: one file for each command, with its flags and its work together."""

from jaxgate.cli.entry import main

__all__ = ["main"]
