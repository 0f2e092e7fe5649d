"""Single kernels for large uncompiled ops. They take sizes and strides at run time."""
