"""The one error type for a pattern that is malformed, cannot be evaluated or is past a limit."""


class PatternError(ValueError):
    """A pattern that attnspec refuses. The message names the cause."""
