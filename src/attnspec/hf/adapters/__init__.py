"""Parts of a call that only some models need. `context.Adapter` says how they take part."""
