"""The `lanewise` command. Each subcommand is a module, and `program` ties them together."""

from lanewise.cli.program import main

__all__ = ["main"]
