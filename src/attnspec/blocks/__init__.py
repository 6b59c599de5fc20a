"""`attnspec.build`: a trainable stack of blocks, from a pattern file. See docs/reference/build.md."""

from attnspec.blocks.model import BuiltModel, build

__all__ = ["BuiltModel", "build"]
