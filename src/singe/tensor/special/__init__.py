"""Special functions, as formulas over the primitives. Each states its derivative."""
