"""Kernels to explicitly vectorised LLVM IR."""
