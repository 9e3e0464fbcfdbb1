"""One builder for each kind of `[model]` section."""
