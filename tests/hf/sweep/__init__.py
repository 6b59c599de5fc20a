"""Every family of transformers, as a tiny random model, with and without `attnspec.hf.apply`."""
