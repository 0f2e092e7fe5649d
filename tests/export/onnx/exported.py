"""An exported file, checked and loaded into ONNX Runtime."""

import collections

import numpy as np
import onnx
import onnxruntime

import singe
from singe import export
from singe.core import tree


def arrays_in(value):
    """As the graph has them: flat, and with float32 for bfloat16."""
    leaves = [leaf for _, leaf in tree.walk(value) if isinstance(leaf, singe.Tensor | np.ndarray)]
    arrays = [np.asarray(leaf) for leaf in leaves]
    return [x.astype(np.float32) if x.dtype.name == "bfloat16" else x for x in arrays]


def normal(*shape, dtype=singe.float32, seed=0):
    return singe.tensor(np.random.default_rng([seed, *shape]).normal(size=shape), dtype)


class Exported:
    def __init__(self, model, path, *examples, **options):
        export.onnx(model, path, *examples, **options)
        onnx.checker.check_model(path, full_check=True)
        self.model = model.valid() if hasattr(model, "valid") else model
        self.path = path
        self.graph = onnx.load(path, load_external_data=False).graph
        self.ops = collections.Counter(node.op_type for node in self.graph.node)
        self.initializers = {tensor.name: tensor for tensor in self.graph.initializer}
        self.inputs, self.outputs = _shapes(self.graph.input), _shapes(self.graph.output)
        self.session = self._session()

    def _session(self, optimized_path=""):
        settings = onnxruntime.SessionOptions()
        settings.intra_op_num_threads = 1
        settings.log_severity_level = 4
        if optimized_path:
            settings.optimized_model_filepath = str(optimized_path)
            settings.graph_optimization_level = (
                onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
            )
        return onnxruntime.InferenceSession(self.path, settings, ["CPUExecutionProvider"])

    def runtime_ops(self):
        """The ops that are left once ONNX Runtime has fused what it can."""
        path = self.path.with_suffix(".optimized")
        self._session(path)
        return collections.Counter(node.op_type for node in onnx.load(path).graph.node)

    def __call__(self, *args, **keywords):
        feeds = dict(zip(self.inputs, arrays_in((args, keywords)), strict=True))
        return self.session.run(None, feeds)

    def assert_matches(self, *args, rtol=1e-4, atol=1e-5, **keywords):
        expected = arrays_in(self.model(*args, **keywords))
        for found, wanted in zip(self(*args, **keywords), expected, strict=True):
            if wanted.dtype.kind == "f":
                np.testing.assert_allclose(found, wanted, rtol, atol, strict=True)
            else:
                np.testing.assert_array_equal(found, wanted, strict=True)


def _shapes(ports):
    return {
        port.name: [dim.dim_param or dim.dim_value for dim in port.type.tensor_type.shape.dim]
        for port in ports
    }
