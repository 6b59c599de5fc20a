"""Context parallelism: `parallel` runs it on torch.distributed, and `predict` costs it with no torch."""

from attnspec.sharding.prediction import Prediction, predict

__all__ = ["Prediction", "predict"]
