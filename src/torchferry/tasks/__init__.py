"""Models that take raw rows, such as texts, photos or recordings."""
