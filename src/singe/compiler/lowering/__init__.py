"""From primitives with shapes to flat nodes with strided views. It knows no CPU."""
