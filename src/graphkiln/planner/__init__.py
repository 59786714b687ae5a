"""From a module to a plan: fused kernels in the order in which they run, and a buffer for every tensor."""
