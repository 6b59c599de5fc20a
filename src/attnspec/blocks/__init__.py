"""`attnspec.build`: a trainable stack of blocks, straight from a pattern file. See docs/build.md."""

from attnspec.blocks.model import BuiltModel, build

__all__ = ["BuiltModel", "build"]
