"""The elementary functions' errors, in units in the last place.

`python tests/support/maths.py 1000000` prints the largest, with so many points of each kind.
"""

import sys

import numpy as np
import pytest

import singe
from singe.backends import devices
from singe.backends.numpy import NumpyBackend
from singe.compiler import single_ops
from singe.compiler.cpu import target
from singe.core import dtypes
from singe.core.ops import Op

BOUNDS = {  # in float32 and in float64
    **dict.fromkeys(["exp", "expm1", "sinh", "cosh", "asin", "acos", "atan", "hypot"], (1.5, 1.5)),
    **dict.fromkeys(["log", "log1p", "log2", "log10", "asinh", "atanh"], (1.5, 1.5)),
    **dict.fromkeys(["sin", "cos", "tan", "acosh", "atan2"], (2, 2)),
    **dict.fromkeys(["tanh", "erf"], (7, 2)),
    "pow": (1, 1.5),
}
EXACT = ["floor", "round", "nextafter", "remainder", "floor_divide"]
BINARY = {"atan2", "hypot", "pow", "nextafter", "remainder", "floor_divide"}
MODES = ["compiled", "without-fma", "uncompiled"]


def run(name, operands, mode="compiled", **changes):
    """Only the kernel of an uncompiled op keeps denormals."""
    chosen, x = target.host()._replace(**changes), operands[0]
    if mode == "without-fma":
        oldest = {"cpu": "x86-64", "features": "", "lanes": 4} if chosen.is_x86 else {}
        chosen = chosen._replace(has_fma=False, **oldest)
    dtype = dtypes.from_numpy(x.dtype)
    if mode == "uncompiled":
        return single_ops.run(chosen, NumpyBackend(), Op(name), operands, x.shape, dtype, None)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(devices.backend_of("cpu"), "target", chosen)
        tensors = [singe.tensor(operand, dtype, "cpu") for operand in operands]
        return singe.jit(lambda *xs: getattr(singe, name)(*xs))(*tensors).numpy()


def anywhere(rng, dtype, count):
    """Every bit pattern is as likely as any other."""
    return np.frombuffer(rng.bytes(count * np.dtype(dtype).itemsize), dtype)


def around(rng, centres, dtype, count):
    """At all distances, down to the last place."""
    distances = 2 ** rng.uniform(-np.finfo(dtype).nmant - 2, 0, count)
    return rng.choice(centres, count) * (1 + distances * rng.choice([-1, 1], count))


def near_quarter_turns(rng, dtype, count):
    """Random multiples of pi / 2, and in each binade the floats that come closest to one."""
    mpmath, info, closest = pytest.importorskip("mpmath"), np.finfo(dtype), []
    with mpmath.workprec(1400):
        for exponent in range(-info.nmant, info.maxexp - info.nmant - 1):
            # The denominators of a continued fraction give the best approximations.
            rest, before, size = mpmath.frac(mpmath.ldexp(2 / mpmath.pi, exponent)), 0, 1
            top, bottom = 2**256, int(mpmath.ldexp(rest, 256))
            while (following := top // bottom * size + before) < 2 ** (info.nmant + 1):
                top, bottom, before, size = bottom, top % bottom, size, following
            closest.append(np.ldexp(float(size), exponent))
    return np.r_[closest, np.rint(2 ** rng.uniform(0, 24, count)) * (np.pi / 2)]


@np.errstate(all="ignore")
def points(name, dtype, count):
    """The whole range, and where a function changes its method, overflows or has a zero."""
    rng, info = np.random.default_rng(0), np.finfo(dtype)
    edges = np.log([float(info.max), float(info.tiny), float(info.smallest_subnormal)])
    centres = [0.25, 0.5, 1, 2, 6, 20, 2**0.5, 0.5**0.5, 2**0.5 - 1, 1 - 0.5**0.5, np.pi / 4]
    centres += [*np.log(2) * np.array([0.25, 0.5, 0.75, 1.5]), *edges, edges[0] + np.log(2)]
    centres += [2**17, 2**20, 2**info.nmant, float(info.tiny), float(info.max)]

    def draw():
        parts = [anywhere(rng, dtype, count), around(rng, centres, dtype, count)]
        parts += [rng.uniform(0, high, count) for high in (1, 2, 8, 1.1 * edges[0])]
        x = np.concatenate([*parts, 2 ** rng.uniform(-60, 60, count)])
        return rng.permutation(x * rng.choice([-1, 1], x.size)).astype(dtype)

    x, y = draw(), draw()
    if name in ("sin", "cos", "tan"):
        x = np.r_[x, near_quarter_turns(rng, dtype, count)]
    elif name == "pow":  # most pairs overflow or are NaN, so these aim at a result
        exponents = rng.uniform(edges[2], 1.01 * edges[0], x.size) / np.log(np.abs(x))
        x, y = np.r_[x, np.abs(x), x], np.r_[y, exponents, np.rint(exponents)]
    elif name in BINARY:
        x, y = np.r_[x, x], np.r_[y, x * around(rng, [-2, -1, 0.5, 1, 3], dtype, x.size)]
    return [part.astype(dtype) for part in ([x, y] if name in BINARY else [x])]


@np.errstate(all="ignore")
def reference(name, operands):
    wide = np.float64 if operands[0].dtype == np.float32 else np.longdouble
    if np.finfo(wide).nmant <= np.finfo(operands[0].dtype).nmant:
        pytest.skip("needs a long double that is wider than float64")
    if name != "erf":
        return getattr(np, name)(*(x.astype(wide) for x in operands))
    # A series without cancellation: 2 / sqrt(pi) * e^-x^2 * sum of x (2 x^2)^n / (2n + 1)!!.
    x = np.clip(operands[0].astype(wide), -6.5, 6.5)
    total = np.ones_like(x)
    for n in range(140, 0, -1):
        total = 1 + total * (2 * x * x) / (2 * n + 1)
    return x * total * np.exp(-x * x) / np.sqrt(np.atan(wide(1)))


def is_denormal(x):
    return (x != 0) & (np.abs(x) < np.finfo(x.dtype).tiny)


@np.errstate(all="ignore")
def errors(name, operands, exact, mode):
    """Infinite where just one of the two is NaN."""
    found = run(name, operands, mode)
    assert found.dtype == operands[0].dtype
    info, rounded = np.finfo(found.dtype), exact.astype(found.dtype)
    # Infinity counts as the step after the largest float.
    limit = 2 * exact.dtype.type(2) ** (info.maxexp - 1)
    ours, theirs = (np.clip(x.astype(exact.dtype), -limit, limit) for x in (found, exact))
    unit = np.spacing(np.minimum(np.abs(rounded), info.max / 1.5))
    result = np.abs(ours - theirs) / unit
    result[np.isnan(result)] = np.inf
    result[np.isnan(found) & np.isnan(exact)] = 0
    least = 2e-38 if (name, found.dtype) == ("exp", np.float32) else info.tiny * (1 + 8 * info.eps)
    if mode != "uncompiled":
        result[(found == 0) & (np.abs(exact) < least)] = 0
        result[np.any([is_denormal(x) for x in operands], axis=0)] = 0
    elif (name, found.dtype) == ("exp", np.float32):
        result[exact < 1e-37] *= BOUNDS["exp"][0] / 5  # the manual allows 5 there
    return result


if __name__ == "__main__":
    for name in sys.argv[2:] or BOUNDS:
        for dtype in (np.float32, np.float64):
            operands = points(name, dtype, int(sys.argv[1]))
            exact = reference(name, operands)
            print(f"{name:6}", dtype.__name__, end="")
            for mode in MODES:
                found = errors(name, operands, exact, mode)
                place = ", ".join(f"{x[found.argmax()]:.6g}" for x in operands)
                print(f"  {mode} {found.max():.2f} at {place}", end="")
            print(flush=True)
