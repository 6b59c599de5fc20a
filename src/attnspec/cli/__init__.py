"""The `attnspec` command. `app.py` lists its subcommands, and `common.py` has what they share."""

from attnspec.cli.app import COMMANDS, build_app, main

__all__ = ["COMMANDS", "build_app", "main"]
