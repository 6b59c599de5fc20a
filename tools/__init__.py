"""Programs for working on attnspec. They are not installed with it."""
