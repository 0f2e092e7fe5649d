"""The elementary functions, as vector code for float32 and float64.

Each lane's result depends on that lane alone. Special values are those of C. `docs/compiling.md`
states the errors, which hold with and without fused multiply-add.
"""
