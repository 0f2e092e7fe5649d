"""Export to a C library or a WebAssembly module."""
