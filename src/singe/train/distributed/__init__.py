"""Data-parallel training on several devices, in several processes, or both."""
