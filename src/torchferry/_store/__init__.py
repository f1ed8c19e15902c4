"""Results on disk, found again by the content of their rows. Nothing here knows of models."""
