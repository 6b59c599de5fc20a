"""`attnspec.build`: a trainable stack of blocks, straight from a pattern file. See docs/build.md."""

from attnspec.blocks.model import Blocks, build

__all__ = ["Blocks", "build"]
