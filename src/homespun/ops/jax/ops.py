"""The decoder's ops as one shard of a mesh does them. Every shape is fixed, and there is no backward pass."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from torch import nn

from homespun.ops.layers import Linear, Nonlinearity, Norm
from homespun.ops.layout import Attention

AXIS = "shards"
ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "silu": jax.nn.silu,
    "gelu": partial(jax.nn.gelu, approximate=False),
    "gelu_tanh": jax.nn.gelu,
    "relu": jax.nn.relu,
}


class Rows(NamedTuple):
    """What a `Segment` says of each token of a pass."""

    slot: Array
    position: Array
    key_start: Array
    prefix_start: Array
    prefix_stop: Array


def product(pattern: str, x: Array, y: Array) -> Array:
    """In the type of `y`, summed in fp32. A TPU would round even fp32 operands unless it is told not to."""
    exactness = "highest" if y.dtype == jnp.float32 else None
    return jnp.einsum(pattern, x.astype(y.dtype), y, precision=exactness, preferred_element_type=jnp.float32)


class JaxOps:
    def __init__(self, arrays: Mapping[nn.Module, Mapping[str, Any]], slopes: Array) -> None:
        """The decoder's modules only stand for their `arrays`. `slopes` are ALiBi's for this shard, or zeros."""
        self._arrays, self._slopes = arrays, slopes

    def norm(self, x: Array, norm: Norm, onto: Array | None = None) -> Array:
        own, x = self._arrays[norm], x - x.mean(axis=-1, keepdims=True) if norm.centred else x
        y = x * jax.lax.rsqrt(jnp.square(x).mean(axis=-1, keepdims=True) + norm.eps) * own["weight"] + own.get(
            "bias", 0
        )
        return y if onto is None else onto + y

    def norm_heads(self, qkv: Array, shape: Attention, query_norm: Norm, key_norm: Norm) -> Array:
        queries, keys, values = _heads(qkv, shape)
        return jnp.hstack([self.norm(queries, query_norm), self.norm(keys, key_norm), values]).reshape(qkv.shape)

    def project(
        self, x: Array, linear: Linear, first: Norm | Nonlinearity | None = None, onto: Array | None = None,
        unread: bool = False,
    ) -> Array:  # fmt: skip
        if isinstance(first, Norm):
            x = self.norm(x, first)
        elif first is not None:
            gate, *value = jnp.split(x, 1 + first.gated, axis=1)
            x = ACTIVATIONS[first.function](gate) * (value[0] if value else 1)
        own = self._arrays[linear]
        y = product("ti,oi->to", x, own["matrix"]) + own.get("bias", 0)
        for (start, stop), (down, up) in own.get("lora", {}).items():
            y = y.at[:, start:stop].add(product("tr,or->to", product("ti,ir->tr", x, down), up))
        y = jax.lax.psum(y, AXIS) if linear.is_partial else y
        return y if onto is None else onto + y

    def attend(
        self, qkv: Array, shape: Attention, rows: Rows, rotation: tuple[Array, Array] | None, cache: tuple[Array, Array]
    ) -> tuple[Array, tuple[Array, Array]]:
        """Each token is scored against every slot. Both parts of the cache are [key/value heads, slots, head size]."""
        queries, keys, values = _heads(qkv, shape)
        if rotation is not None:
            queries, keys = _rotated(queries, *rotation), _rotated(keys, *rotation)
        keys, values = (
            stored.at[:, rows.slot].set(new.swapaxes(0, 1).astype(stored.dtype))
            for stored, new in zip(cache, (keys, values), strict=True)
        )
        slots, own = jnp.arange(keys.shape[1]), Rows(*(part[:, None] for part in rows))
        in_prefix = (own.prefix_start <= slots) & (slots < own.prefix_stop)
        distances = jnp.where(in_prefix, own.position - (slots - own.prefix_start), own.slot - slots)
        is_seen = (in_prefix | (own.key_start <= slots) & (slots <= own.slot)) & (distances < (shape.window or 2**30))
        grouped = queries.reshape(len(qkv), shape.kv_heads, -1, shape.head_size)
        scores = product("tkgd,ksd->kgts", grouped, keys) * shape.scale
        scores -= self._slopes.reshape(shape.kv_heads, -1, 1, 1) * distances
        mixed = product("kgts,ksd->tkgd", jax.nn.softmax(scores, where=is_seen), values)
        return mixed.reshape(len(qkv), -1), (keys, values)


def _heads(qkv: Array, shape: Attention) -> list[Array]:
    by_head = qkv.reshape(len(qkv), -1, shape.head_size)
    return jnp.split(by_head, [shape.heads, shape.heads + shape.kv_heads], axis=1)


def _rotated(x: Array, cos: Array, sin: Array) -> Array:
    (a, b, rest), cos, sin = jnp.split(x, [cos.shape[1], 2 * cos.shape[1]], axis=2), cos[:, None], sin[:, None]
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin, rest], axis=2)
