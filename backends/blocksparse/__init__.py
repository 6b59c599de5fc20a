"""Flash attention over tiles in plain torch ops, for any device."""
