"""Checks the table of PyTorch's operators against PyTorch's own samples, gradients included.

    python tests/support/operator_samples.py [--samples N] [--checks ...] [--types ...] [NAME ...]

Each sample must match or raise `UnsupportedError`. Importing the samples freezes PyTorch's flags
and changes the warning filters, so tests run this file in a process of its own.
"""

import argparse
import collections
import contextlib
import fnmatch
import gc
import json
import random
import sys
import traceback
import warnings
import zlib
from pathlib import Path

import pytest
import torch
from torch.testing._internal import common_methods_invocations as database
from torch.utils import _pytree

import singe
from singe.core.errors import TraceError
from singe.interop.pytorch import calls, values
from singe.interop.pytorch.errors import UnsupportedError

sys.path.insert(0, str(Path(__file__).parents[1]))
from support import operator_exceptions as exceptions
from support.free_axes import interpreted

TYPES = ("float32", "float64", "int64", "bool", "bfloat16", "float16", "uint8")
CHECKS = ("function", "strided", "inplace", "out", "jit", "free", "errors")
# PyTorch's tolerances, as (rtol, atol), from `torch.testing.assert_close`.
TOLERANCES = {
    torch.float16: (1e-3, 1e-5),
    torch.bfloat16: (1.6e-2, 1e-5),
    torch.float32: (1.3e-6, 1e-5),
    torch.float64: (1e-7, 1e-7),
}
# Random upstream gradients, repeated to fill any shape. Every type holds them exactly.
UPSTREAM = torch.randn(251, generator=torch.Generator().manual_seed(0)).mul(32).round() / 32
# The samples would seed the generator and restore it, which hides that an op has drawn from it.
database.wrapper_set_seed = lambda op, *args, **kwargs: op(*args, **kwargs)


class NotApplicableError(Exception):
    """PyTorch itself does not run this form of the sample."""


class Case:
    """A sample in one form, as a function of its tensors that runs in both libraries."""

    def __init__(self, info, sample, check):
        self.info, self.sample, self.check = info, sample, check
        self.leaves, self.nesting = _pytree.tree_flatten(
            (sample.input, sample.args, sample.kwargs), is_leaf=lambda x: type(x) is torch.Size
        )
        self.tensors = [x.detach() for x in self.leaves if torch.is_tensor(x)]
        self.outs = None
        self.tracked = [
            check != "errors" and info.supports_autograd and x.requires_grad
            for x in self.leaves
            if torch.is_tensor(x)
        ]

    def __call__(self, *tensors):
        given = iter(map(_strided, tensors) if self.check == "strided" else tensors)
        leaves = [next(given) if torch.is_tensor(x) else x for x in self.leaves]
        first, args, kwargs = _pytree.tree_unflatten(leaves, self.nesting)
        if self.check == "inplace":
            first = first.clone()
            self.info.inplace_variant(first, *args, **kwargs)
            return [first]
        if self.outs is not None:
            outs = [torch.zeros(y.shape, dtype=y.dtype) for y in self.outs]
            self.info.op(first, *args, **kwargs, out=outs[0] if len(outs) == 1 else tuple(outs))
            return outs
        result = self.info.op(first, *args, **kwargs)
        # Some ops update an argument, such as running statistics.
        changed = [x for x, tracked in zip(tensors, self.tracked, strict=True) if not tracked]
        self.results = len(leaves := _pytree.tree_leaves(result))
        return leaves + changed


def _strided(x):
    """The same values, with gaps and with the axes in the opposite order in memory."""
    order = list(reversed(range(x.ndim)))
    return torch.stack([x.permute(order)] * 2, -1)[..., 1].permute(order)


Reference = collections.namedtuple("Reference", "results roots gradients is_random")


def reference(case, tensors):
    inputs = [
        x.clone(memory_format=torch.contiguous_format).requires_grad_(tracked)
        for x, tracked in zip(tensors, case.tracked, strict=True)
    ]
    before = torch.get_rng_state()
    try:
        results = case(*inputs)
    except Exception as error:
        raise NotApplicableError from error
    is_random = not torch.equal(before, torch.get_rng_state())
    roots = {n: y for n, y in enumerate(results) if torch.is_tensor(y) and y.requires_grad}
    sources = [x for x in inputs if x.requires_grad]
    try:
        places = [torch.arange(y.numel()).reshape(y.shape) + n for n, y in roots.items()]
        seeds = [UPSTREAM[place % len(UPSTREAM)] for place in places]
        gradients = torch.autograd.grad([*roots.values()], sources, seeds, materialize_grads=True)
    except (RuntimeError, ValueError):  # PyTorch has none
        roots, gradients = {}, []
    return Reference(results, tuple(roots), list(gradients), is_random)


def imported(case):
    def weighted(y, n):
        places = (singe.arange(y.size).reshape(y.shape) + n) % len(UPSTREAM)
        return (y * singe.tensor(UPSTREAM.numpy())[places].astype(y.dtype)).sum()

    def function(tensors, roots):
        inputs = [
            x.require_grad() if tracked else x
            for x, tracked in zip(tensors, case.tracked, strict=True)
        ]
        results = calls.run(case, tuple(inputs), {})
        terms = [weighted(results[n], n) for n in map(int, roots) if results[n].tracked]
        found = sum(terms).backward() if terms else {}
        gradients = [(found.get(x), x) for x in inputs if x.tracked and roots]
        return results, [singe.zeros_like(x) if grad is None else grad for grad, x in gradients]

    return function


def tolerance(info, dtype):
    """The widest that PyTorch's tests give this op on the CPU."""
    rtol, atol = TOLERANCES.get(dtype, (0, 0))
    for entry in info.decorators:
        if getattr(entry, "device_type", None) not in (None, "cpu"):
            continue
        for decorator in getattr(entry, "decorators", [entry]):
            if (given := getattr(decorator, "d", {}).get(dtype)) is not None:
                rtol = max(rtol, getattr(given, "rtol", 0))
                atol = max(atol, getattr(given, "atol", given))
    return rtol, atol


def assert_matches(case, found, expected, exact, what, with_values):
    if not torch.is_tensor(expected):
        assert found == expected or (found != found and expected != expected), (found, expected)
        return
    found, expected = values.copy_to_torch(found), expected.detach()
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype), (
        f"{what}: {found.dtype}{list(found.shape)}, not {expected.dtype}{list(expected.shape)}"
    )
    rtol, atol = tolerance(case.info, expected.dtype)
    if not with_values or torch.isclose(found, expected, rtol, atol, equal_nan=True).all():
        return
    if found.is_floating_point() and (truth := exact()) is not None:
        # As in PyTorch's tests of its decompositions: be as near to float64 as PyTorch is.
        truth = truth.detach().double()
        slack = (expected - truth).abs().nan_to_num(0, 0, 0).max().item()
        is_near = torch.isclose(found.double(), truth, rtol, atol + slack, equal_nan=True)
        is_near |= found == truth.to(found.dtype)  # which may have overflowed
        if (is_near | torch.isclose(found, expected, rtol, atol, equal_nan=True)).all():
            return
    torch.testing.assert_close(
        found, expected, rtol=rtol, atol=atol, equal_nan=True, msg=lambda text: f"{what}: {text}"
    )


def compare(case, function, tensors):
    expected = reference(case, tensors)
    results, gradients = function([*map(values.copy_from_torch, tensors)], expected.roots)
    with_values = not (expected.is_random or case.info.has_nondeterministic_output)

    name = case.info.full_name

    def exact(part, place):
        try:
            wide = [x.double() if x.is_floating_point() else x for x in tensors]
            return getattr(reference(case, wide), part)[place]
        except (NotApplicableError, IndexError):
            return None

    for part, found in (("results", results), ("gradients", gradients)):
        for place, pair in enumerate(zip(found, getattr(expected, part), strict=True)):
            what = f"{part}[{place}]"
            dtype = getattr(pair[1], "dtype", None)
            differs = exceptions.difference(name, case.check, tensors, part, place, dtype)
            compares = with_values and not differs
            assert_matches(case, *pair, lambda: exact(part, place), what, compares)  # noqa: B023


def compare_at_two_sizes(case):
    """Axes of one size share a name. The second call has one element fewer along each."""
    shapes = [[f"n{n}" if n > 2 else None for n in x.shape] for x in case.tensors]
    if not any(map(any, shapes)):
        raise NotApplicableError
    axes = {f"tensors.{n}": shape for n, shape in enumerate(shapes) if any(shape)}
    compiled = singe.jit(imported(case), free_axes=axes)
    compare(case, compiled, case.tensors)
    smaller = [x[tuple(slice(n - (n > 2)) for n in x.shape)] for x in case.tensors]
    if not exceptions.is_among(case.info.full_name, exceptions.UNSAFE_TO_CUT):
        try:
            compare(case, compiled, smaller)
        except NotApplicableError:
            return


def require_rejection(case):
    try:
        reference(case, case.tensors)
    except NotApplicableError:
        try:
            calls.run(case, tuple(map(values.copy_from_torch, case.tensors)), {})
        except Exception:
            return
        if exceptions.is_harmless(str(sys.exc_info()[1].__cause__)):
            raise NotApplicableError from None
        raise AssertionError(f"no error for: {sys.exc_info()[1].__cause__}") from None
    raise NotApplicableError  # the fault was in the tensors' memory, and these are copies


def run(case):
    if any(x.layout is not torch.strided or x.is_meta for x in case.tensors):
        raise NotApplicableError  # no module could hold it
    if case.check in ("jit", "free") and singe.zeros(()).device == "numpy":
        raise NotApplicableError  # which never traces
    if case.check == "errors":
        return require_rejection(case)
    if case.check == "free":
        return compare_at_two_sizes(case)
    if case.check == "inplace" and (not case.info.inplace_variant or case.sample.broadcasts_input):
        raise NotApplicableError
    if case.check == "out":
        case.tracked = [False] * len(case.tensors)
        outs = reference(case, case.tensors).results[: case.results]
        if not case.info.supports_out or not all(map(torch.is_tensor, outs)):
            raise NotApplicableError
        case.outs = outs
    function = imported(case)
    return compare(case, singe.jit(function) if case.check == "jit" else function, case.tensors)


def outcome(name, case):
    try:
        run(case)
    except NotApplicableError:
        return "skipped", ""
    except UnsupportedError as error:
        is_listed = exceptions.is_unsupported(name)
        expected = is_listed or any(reason in str(error) for reason in exceptions.REASONS)
        return "unsupported" if expected else "failed", f"unsupported: {error}"
    except Exception as error:
        if isinstance(error, TraceError) and exceptions.is_among(name, exceptions.NEED_VALUES):
            return "needs values", ""
        place = traceback.extract_tb(error.__traceback__)[-1]
        return "failed", f"{error!r} at {Path(place.filename).name}:{place.lineno}"
    return "matched", ""


def samples_of(info, dtype, check):
    if check == "errors":
        has_errors = info.error_inputs_func and dtype is torch.float32
        return [x.sample_input for x in info.error_inputs("cpu")] if has_errors else []
    if dtype not in info.supported_dtypes("cpu"):
        return []
    tracks = info.supports_autograd and dtype in info.supported_backward_dtypes("cpu")
    return list(info.sample_inputs("cpu", dtype, requires_grad=tracks and dtype.is_floating_point))


def check_all(patterns, plan, seed=0):
    """Yields every outcome. `plan` has the most samples of an op for each (type, check).

    With a fraction, that share of the ops gets one.
    """
    for info in database.op_db:
        name = info.full_name
        if patterns and not any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns):
            continue
        made = {}
        for (kind, check), most in plan.items():
            picker = random.Random(zlib.crc32(f"{name} {kind} {check} {seed}".encode()))
            count = int(most + picker.random())
            if not count or (exceptions.is_unsupported(name) and check != "function"):
                continue
            key = kind, check == "errors"
            if key not in made:
                made[key] = samples_of(info, getattr(torch, kind), check)
            for place in sorted(picker.sample(range(len(made[key])), min(count, len(made[key])))):
                torch.manual_seed(place)
                case = Case(info, made[key][place], check)
                yield name, kind, check, place, *outcome(name, case), case


def report(outcomes):
    """Prints each failure, and then the counts for each form. Returns the counts for each op."""
    by_op, by_form = (collections.defaultdict(collections.Counter) for _ in range(2))
    for name, kind, check, place, result, why, case in outcomes:
        by_op[name][result] += 1
        by_form[f"{kind} {check}"][result] += 1
        if result == "failed":
            why, sample = (" ".join(text.split())[:400] for text in (why, case.sample.summary()))
            print(f"{name} {kind} {check} {place} | {why} | {sample}", flush=True)
    for form, counts in by_form.items():
        print("#", form, dict(counts))
    return by_op


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", help="patterns such as 'nn.functional.*'")
    parser.add_argument("--samples", type=int, default=10**6, help="at most, in each form")
    parser.add_argument("--types", nargs="+", default=TYPES, choices=TYPES)
    parser.add_argument("--checks", nargs="+", default=CHECKS, choices=CHECKS)
    parser.add_argument("--plan", nargs="+", metavar="TYPE:CHECK:N", help="replaces those three")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--interpret", action="store_true", help="run traces without compiling")
    parser.add_argument("--seed", type=int, default=0, help="picks other samples")
    parser.add_argument("--report", type=Path, help="a JSON file for the counts of each op")
    options = parser.parse_args()
    plan = {(kind, check): options.samples for kind in options.types for check in options.checks}
    if options.plan:
        plan = {(kind, check): float(n) for kind, check, n in (x.split(":") for x in options.plan)}
    warnings.simplefilter("ignore")
    gc.freeze()  # or each trace would search all that the samples' import made
    torch.set_num_threads(1)
    singe.set_default_device(options.device)
    with interpreted(pytest.MonkeyPatch()) if options.interpret else contextlib.nullcontext():
        by_op = report(check_all(options.names, plan, options.seed))
    if options.report:
        options.report.write_text(json.dumps(by_op))
    return int(any(counts["failed"] for counts in by_op.values()))


if __name__ == "__main__":
    sys.exit(main())
