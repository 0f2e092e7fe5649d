"""Where PyTorch's operator samples are not expected to match, and why."""

import fnmatch

import torch

# The ops that may raise UnsupportedError for any sample. Patterns are over the samples' names.
UNSUPPORTED = {
    "complex numbers": """
        fft.*fft fft.*fft2 fft.*fftn stft complex polar cfloat cdouble chalf view_as_complex
    """,
    "some factorisations, and what needs one": """
        cholesky_inverse geqrf lu lu_solve lu_unpack matrix_exp ormqr triangular_solve linalg.*_ex
        linalg.eig linalg.eigvals linalg.householder_product linalg.ldl_* linalg.lstsq* linalg.lu*
        linalg.pinv.hermitian linalg.tensorinv
    """,
    "special functions": """
        i0 special.i0e special.i1* special.*bessel* special.airy_ai special.*polynomial*
        special.zeta igamma igammac signal.windows.kaiser
    """,
    "bits and memory": "frexp hash_tensor as_strided_scatter",
    "sparse tensors": "to_sparse sparse.*",
    "others": """
        gcd lcm histogram histogramdd nonzero_static _segment_reduce.*
        nn.functional.linear_cross_entropy.chunked*
    """,
}
# Elsewhere, the error must give one of these reasons.
REASONS = (
    "complex",
    "needs a version for",  # convolution, pooling and resizing of integers
    "needs a negative",  # eps, divisor or correction
    "embedding_bag (it needs scale_grad_by_freq)",
    "layout torch.sparse",
    "aten._native_batch_norm_legit,",  # with out=, while it also updates the statistics
)
# The ops whose result's shape, or a Python value, may depend on the values. They may raise
# TraceError when compiled.
NEED_VALUES = """
    nonzero argwhere masked_select unique* bincount repeat_interleave item equal allclose
    cov narrow tensor_split __getitem__ index_put nn.functional.one_hot
"""
# PyTorch does not check these ops' indices, so it misreads samples that are cut short.
UNSAFE_TO_CUT = """
    nn.functional.embedding_bag nn.functional.max_unpool* max_pool2d_with_indices_backward
    _segment_reduce.* *lu_solve lu_unpack linalg.ldl_solve nn.functional.ctc_loss take_along_dim
"""


def is_among(name, patterns):
    return any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns.split())


def is_unsupported(name):
    return is_among(name, " ".join(UNSUPPORTED.values()))


def is_harmless(message):
    """PyTorch rejects these, and singe gives the right number."""
    return "out tensor to have dtype" in message or "expects Long tensor out" in message


def difference(name, check, tensors, part, place, dtype):
    """Why these values may differ from PyTorch's, if they may. Types and shapes never do."""
    is_value = (part, place) == ("results", 0) and name != "argsort"
    if (
        is_among(name, "topk kthvalue mode sort msort argsort")
        and not is_value
        and _has_ties(tensors[0])
    ):
        return "PyTorch takes equal elements in any order, and singe in the order of their indices"
    if name.startswith("as_strided") and (check, part) == ("strided", "gradients"):
        return "PyTorch gives no gradient to memory that the result reads outside its argument"
    if is_among(name, "linalg.eigh linalg.svd svd *_lowrank"):
        values = 0 if name == "linalg.eigh" else 1
        if (part, place) != ("results", values):
            return "each build of LAPACK gives the vectors signs of its own"
    if (name, part, place) == ("cholesky_solve", "gradients", 1):
        return "PyTorch gives a gradient to the triangle that it doesn't read"
    if name.startswith("logspace") and dtype in (torch.float16, torch.bfloat16):
        return "PyTorch first rounds the two exponents to half precision"
    return None


def _has_ties(x):
    return len(torch.unique(x.double())) < x.numel()
