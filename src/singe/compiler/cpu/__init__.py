"""From fused loops to kernels, tasks and native code for one CPU."""
