"""Model families that need code of their own to run a pattern. `registry.py` lists them."""
