"""The plug-in that makes vLLM run a pattern. vLLM finds it by its entry point, and calls `register`.

`plugin.py` finds the pattern and refuses what cannot be served. Only with a pattern does it load
`attention.py`, which runs the layers, and `blocks.py`, which tells the scheduler which blocks to keep.
`compat.py` has every name that they use of vLLM.
"""

from attnspec.vllm.plugin import register

__all__ = ["register"]
