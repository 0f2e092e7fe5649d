"""The classes and functions in a PyTorch file's pickle that have a meaning for singe."""

import re

STORAGE = re.compile(r"torch\.(?:cuda\.|storage\.)?(\w+)Storage")
ELEMENT_TYPE = re.compile(r"torch\.(bool|(?:u?int|b?float|complex)\d\w*)")
TENSORS = {"torch._utils._rebuild_tensor", "torch._utils._rebuild_tensor_v2"}
TENSOR_WITH_TYPE = "torch._utils._rebuild_tensor_v3"
TENSOR_WITH_ATTRIBUTES = "torch._tensor._rebuild_from_type_v2"
# Sparse, quantized and nested tensors, and those with no elements, on the meta device.
SPECIAL_TENSOR = re.compile(r"torch\._utils\._rebuild_\w+")
DICTS = {"collections.OrderedDict", "collections.Counter"}
DEFAULT_DICT = "collections.defaultdict"
NUMPY_SCALARS = {"numpy.core.multiarray.scalar", "numpy._core.multiarray.scalar"}
NUMPY_ARRAY = re.compile(r"numpy\._?core\.(multiarray\._reconstruct|numeric\._frombuffer)")
BYTES = "_codecs.encode"
# A call to one of these is replaced by its first argument.
WRAPPERS = {
    "torch._utils._rebuild_parameter",
    "torch._utils._rebuild_parameter_with_state",
    "torch._utils._rebuild_device_tensor_from_cpu_tensor",
    "torch.nn.parameter.Parameter",
    "torch.Size",
    "builtins.set",
    "__builtin__.set",
    BYTES,
}
