"""From a lowered graph to fused loops over buffers. It knows no CPU."""
