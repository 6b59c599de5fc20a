"""The ways to run a plan. Each folder has a `backend` module that follows `interface.Backend`."""
