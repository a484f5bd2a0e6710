"""The embedded sampler: continuous batching over a prefix tree of cached tokens."""
