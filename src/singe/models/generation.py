"""Generating text a token at a time, with a key/value cache and few compiled programs.

The prompts' length and the cache's capacity are free axes. New tokens are read by a program of
their own, which is planned for one token at a time.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from singe.core.backend import Array
from singe.core.errors import ArgumentError, TraceError
from singe.graph import tracing
from singe.models.sampling import Sampler
from singe.nn import KeyValueCache
from singe.tensor import checks
from singe.tensor.base import Tensor
from singe.tensor.ops import creation
from singe.tensor.ops.movement import concat, resized
from singe.transforms.jit.free_axes import Spec
from singe.transforms.jit.function import jit

if TYPE_CHECKING:
    from singe.models.language_model import LanguageModel

Steps = Iterator[Array]
"""The new tokens of each step, [batch]. A step is computed when it is asked for."""

_PROGRAMS_KEPT = 64
_SPARE_POSITIONS = 128
"""Attention reads a cache's whole capacity, so that grows by this much at a time."""


class _Window(NamedTuple):
    """The tokens at each cache position, as arrays of shape [batch, capacity]."""

    ids: Array
    positions: Array
    real: Array


def steps(
    name: str,
    model: LanguageModel,
    prompts: Tensor,
    mask: Tensor | None,
    max_new_tokens: int,
    sampler: Sampler,
    eos_token_id: object,
) -> Steps:
    """This is no generator itself, so that it checks the arguments at once."""
    if tracing.thread.trace is not None:
        raise TraceError(f"{name} compiles its own steps. Call it outside jit.")
    most = checks.integer(name, "max_new_tokens", max_new_tokens, least=0)
    listed = () if eos_token_id is None else checks.each(eos_token_id)
    endings = [checks.integer(name, "eos_token_id", token, least=0) for token in listed]
    given = prompts.numpy()
    real = np.ones(given.shape, bool) if mask is None else mask.numpy()
    _check_lengths(name, real.sum(1), most, model._longest())
    if not most or not len(given):
        return iter(())

    start = int(real.sum(1).max())
    return _fill(model, _window(given, real, start, start + most), start, sampler, endings)


def joined(prompts: Tensor, new: Steps) -> Tensor:
    return creation.tensor(np.column_stack([prompts.numpy(), *new]), device=prompts.device)


def _check_lengths(name: str, lengths: Array, new: int, positions: int) -> None:
    if not lengths.all():
        raise ArgumentError(f"{name}: attention_mask hides all of prompt {lengths.argmin()}.")
    if (longest := lengths.max(initial=0)) + new > positions:
        raise ArgumentError(
            f"{name}: a prompt of {longest} tokens and max_new_tokens={new} are more than the "
            f"model's {positions} positions."
        )


def _window(prompts: Array, real: Array, start: int, capacity: int) -> _Window:
    """Left-pad the prompts so that all end at `start`, where the new tokens begin."""
    columns = np.arange(capacity)
    positions = columns - (start - real.sum(1, keepdims=True))
    ids = np.zeros(positions.shape, np.int64)
    ids[(positions >= 0) & (columns < start)] = prompts[real]
    return _Window(ids, positions.clip(min=0), positions >= 0)


def _fill(
    model: LanguageModel, window: _Window, start: int, sampler: Sampler, endings: list[int]
) -> Steps:
    """Write new tokens into the window from `start` on, and yield each column."""
    batch, capacity = window.ids.shape
    caches = model._new_caches(batch, min(start + _SPARE_POSITIONS, capacity))
    read_prompts, read_token, choose = _programs(model._flat_form().structure, len(caches), batch)

    def state_after(read: Callable[..., Any], first: int, last: int) -> Any:
        nonlocal caches
        if last > caches[0].capacity:
            caches = [_grown(cache, min(_SPARE_POSITIONS, capacity - first)) for cache in caches]
        real = window.real[:, : caches[0].capacity]
        ids, positions = window.ids[:, first:last], window.positions[:, first:last]
        state, caches = read(model, ids, positions, real, caches)
        return state

    state = state_after(read_prompts, 0, start)
    ended = np.zeros(batch, bool)
    for column in range(start, capacity):
        if column > start:
            state = state_after(read_token, column - 1, column)
        chosen = choose(model, state, sampler).numpy()
        window.ids[:, column] = np.where(ended, window.ids[:, column - 1], chosen)
        ended |= [token in endings for token in chosen.tolist()]
        yield window.ids[:, column].copy()
        if ended.all():
            return


def _grown(cache: KeyValueCache, more: int) -> KeyValueCache:
    def longer(x: Tensor) -> Tensor:
        room = creation.zeros(resized(x.shape, 2, more), dtype=x.dtype, device=x.device)
        return concat([x, room], axis=2)

    return cache._replace(keys=longer(cache.keys), values=longer(cache.values))


def _read(
    model: LanguageModel, ids: Tensor, positions: Tensor, real: Tensor, caches: list[KeyValueCache]
) -> tuple[Tensor, list[KeyValueCache | None]]:
    states, updated = model._states(ids, positions, real, caches)
    return states[:, -1], updated


def _choose(model: LanguageModel, state: Tensor, sampler: Sampler) -> Tensor:
    return sampler.of(model._logits(state))


@functools.lru_cache(maxsize=_PROGRAMS_KEPT)
def _programs(_structure: Hashable, layers: int, _batch: int) -> list[Callable[..., Any]]:
    """Separate ones for each model and batch size, so that compiling those causes no warning."""
    held = [f"caches.{layer}.{part}" for layer in range(layers) for part in ("keys", "values")]
    cached: Spec = {"real": (None, "capacity"), **dict.fromkeys(held, (None, None, "capacity"))}
    prompts = dict.fromkeys(["ids", "positions"], (None, "length"))
    return [
        jit(_read, donate="caches", free_axes={**cached, **prompts}),
        jit(_read, donate="caches", free_axes=cached),
        jit(_choose),
    ]
