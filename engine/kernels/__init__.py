"""Device kernels that know nothing of a model: tree attention and the grouped matmul."""
