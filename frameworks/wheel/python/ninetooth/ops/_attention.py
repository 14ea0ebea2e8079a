"""Attention and rotary embeddings. `k` and `v` may have fewer heads than `q`.

The scale is `1 / sqrt(dim)` by default. With `causal`, the last query is at the last key.
"""

from .._launch import Array, T, Target, ensure_count, fill, launch, with_last
from .._native import kernels


def attention(
    q: T,
    k: Array,
    v: Array,
    mask: Array | None = None,
    causal: bool = False,
    scale: float | None = None,
    *,
    out: T | None = None,
) -> T:
    """`softmax(scale q k^T + mask) v`, over `[batch, heads, seq, dim]`."""
    return fill(
        kernels.attention, (q, k, v, mask, causal, scale), out, q, lambda: with_last(q, v.shape[-1])
    )


def jagged_attention(
    q: T,
    k: Array,
    v: Array,
    query_offsets: Array,
    key_offsets: Array,
    most_queries: int,
    causal: bool = False,
    scale: float | None = None,
    *,
    out: T | None = None,
) -> T:
    """Attention over `[rows, heads, dim]`, which the offsets cut into sequences."""
    inputs = (q, k, v, query_offsets, key_offsets, most_queries, causal, scale)
    return fill(kernels.jagged_attention, inputs, out, q, lambda: with_last(q, v.shape[-1]))


def kv_cache_append(
    keys: Array, values: Array, slots: Array, key_cache: Target, value_cache: Target
) -> None:
    """Writes each token's keys and values to its slot of caches of `[slots, ...]`."""
    launch(kernels.kv_cache_append, keys, values, slots, key_cache, value_cache)


def decode_attention(
    q: T,
    key_cache: Array,
    value_cache: Array,
    table: Array,
    lengths: Array,
    scale: float | None = None,
    *,
    out: T | None = None,
) -> T:
    """One query for each sequence, `[batch, heads, dim]`, over `[pages, page size, heads, dim]`."""
    inputs = (q, key_cache, value_cache, table, lengths, scale)
    return fill(
        kernels.decode_attention, inputs, out, q, lambda: with_last(q, value_cache.shape[-1])
    )


def paged_attention(
    q: T,
    offsets: Array,
    key_cache: Array,
    value_cache: Array,
    table: Array,
    lengths: Array,
    sinks: Array | None = None,
    scale: float | None = None,
    window: int | None = None,
    soft_cap: float | None = None,
    key_scale: float = 1.0,
    value_scale: float = 1.0,
    *,
    out: T | None = None,
) -> T:
    """Causal attention over a paged cache, for any mix of prompts and decodes."""
    cache = (key_cache, value_cache, table, lengths)
    inputs = (q, offsets, *cache, sinks, scale, window, soft_cap, key_scale, value_scale)
    return fill(
        kernels.paged_attention, inputs, out, q, lambda: with_last(q, value_cache.shape[-1])
    )


def mla_decode(
    q: T,
    cache: Array,
    table: Array,
    lengths: Array,
    latent: int,
    scale: float | None = None,
    *,
    out: T | None = None,
) -> T:
    """Multi-head latent attention, whose values are the first `latent` elements of the keys."""
    ensure_count("mla_decode", "latent", latent)
    return fill(
        kernels.mla_decode, (q, cache, table, lengths, scale), out, q, lambda: with_last(q, latent)
    )


def rope(x: T, sin: Array, cos: Array, *, out: T | None = None) -> T:
    """Rotates the halves of each head of `[..., seq, heads, dim]`, by `[seq, dim / 2]`."""
    return fill(kernels.rope, (x, sin, cos), out, x)


def rope_interleaved(x: T, sin: Array, cos: Array, *, out: T | None = None) -> T:
    """`rope` that pairs neighbours."""
    return fill(kernels.rope_interleaved, (x, sin, cos), out, x)


def rope_at(x: T, positions: Array, sin: Array, cos: Array, *, out: T | None = None) -> T:
    """`rope` of `[tokens, heads, dim]`, by the rows of the tables that `positions` names."""
    return fill(kernels.rope_at, (x, positions, sin, cos), out, x)


def rope_interleaved_at(
    x: T, positions: Array, sin: Array, cos: Array, *, out: T | None = None
) -> T:
    """`rope_at` that pairs neighbours."""
    return fill(kernels.rope_interleaved_at, (x, positions, sin, cos), out, x)


def rotate(
    x: T,
    sin: Array,
    cos: Array,
    interleaved: bool = False,
    inverse: bool = False,
    *,
    out: T | None = None,
) -> T:
    """`rope` in any layout: the tables broadcast to `[..., dim / 2]`."""
    return fill(kernels.rotate, (x, cos, sin, interleaved, inverse), out, x)
