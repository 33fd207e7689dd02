"""The `condensed` transport of photons and electrons again, on a GPU. The driver is its definition."""
