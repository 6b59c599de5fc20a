"""Release 0.1's pickles of Jamba name this class. Its mixers are now left to the model."""

from transformers.models.jamba.modeling_jamba import JambaMambaMixer as ContinuingJambaMixer

__all__ = ["ContinuingJambaMixer"]
