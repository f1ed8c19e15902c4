"""Where batches come from: sources, sampling, sharding, resume and prefetch."""
