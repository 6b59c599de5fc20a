"""Context parallelism: the ranks of a process group share one long sequence, and send each other keys.

- `partition` decides which rank holds which tokens, which keys travel, and when.
- `prediction` adds those up in one process. Nothing so far needs torch.
- `group` wraps torch.distributed, and `sequence` keeps what the ranks have agreed on.
- `schedule` makes one rank's plan for one layer, and `exchange` runs it. Its docstring has a worked example.
- `stack` has `attnspec.context_parallel`, and the modules that users call.
"""

from attnspec.sharding.prediction import Prediction, predict

__all__ = ["Prediction", "predict"]
