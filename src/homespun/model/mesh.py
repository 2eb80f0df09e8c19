"""Runs the decoder on a JAX mesh. There are two programs: one pass, and a loop that writes several tokens."""

import itertools
from collections.abc import Callable, Hashable, Iterable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import Array
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from torch import Tensor

from homespun.model.batch import Batch
from homespun.model.build import Reader
from homespun.model.cache import DecoderCache
from homespun.model.decoder import Decoder
from homespun.model.split import SplitNetwork
from homespun.ops.jax.ops import AXIS, JaxOps, Rows, product
from homespun.ops.layers import Linear, Norm, TokenTable
from homespun.ops.layout import Layout

ROWS = 64  # of a pass; a TPU multiplies so many in the time that it takes to read the weights
LANES, STEPS = 8, 16  # of the loop
LEAST_SLOTS = 4096
SPLIT, WHOLE = PartitionSpec(AXIS), PartitionSpec()

Layers = list[tuple[Array, Array]]
Choose = Callable[[Array, Any, Array], tuple[Array, Any]]  # from logits, its state and the step: tokens and a new state


class Arrays(NamedTuple):
    """All that a program reads. Tokens are split by vocabulary, and the layers' parts lie one shard after another."""

    layers: dict[str, dict[str, Any]]  # by the name of each module
    slopes: Array
    tables: list[dict[str, Array]]  # the embedding and the head
    by_position: dict[str, Any]


class MeshNetwork(SplitNetwork):
    def __init__(self, reader: Reader, config: dict[str, Any], count: int, precision: str) -> None:
        super().__init__(reader, config, count)
        self.mesh, self.precision = Mesh(np.array(jax.local_devices()[:count]), (AXIS,)), precision
        self.dtype = jnp.float32 if precision == "fp32" else jnp.bfloat16
        self.programs: _Programs

    def start(self) -> str:
        parts = [shard.of(self.decoder, Decoder(shard.spec, self.decoder.ops)) for shard in self.shards]
        self.programs, self._layers = _Programs(parts[0], self.mesh), dict[str, dict[str, Any]]()
        for name in self.programs.modules:
            own = [part.get_submodule(name) for part in parts]
            self._layers[name] = {"bias": self.split(one.bias for one in own)} if own[0].bias is not None else {}
            if isinstance(own[0], Norm):
                self._layers[name]["weight"] = self.split(one.weight for one in own)
            else:
                self._layers[name]["matrix"] = self.split((one.weight.read() for one in own), self.dtype)  # type: ignore[union-attr,operator]
        shapes = [part.spec.attention[0] for part in parts]
        self._slopes = self.split(torch.tensor(shape.slopes or [0.0] * shape.heads) for shape in shapes)
        self._split_tables()
        return f"The weights are in {self.precision}, over {len(parts)} {self.mesh.devices[0].device_kind} devices."

    def split(self, parts: Iterable[Any], dtype: Any = jnp.float32) -> Array:
        """Each part goes to its device as soon as it has been read."""
        placed = [
            jax.device_put(part.detach().float().numpy().astype(dtype), device)
            for part, device in zip(parts, self.mesh.devices, strict=True)
        ]
        shape = len(placed) * len(placed[0]), *placed[0].shape[1:]
        return jax.make_array_from_single_device_arrays(shape, NamedSharding(self.mesh, SPLIT), placed)

    def whole(self, tensor: Tensor) -> Array:
        return jax.device_put(tensor.detach().numpy(), NamedSharding(self.mesh, WHOLE))

    def new_cache(self) -> DecoderCache:
        if self.has_new_tables:
            self._split_tables()
        return MeshCache(self)

    def free_memory(self) -> int:
        if not (known := self.mesh.devices[0].memory_stats()):
            return super().free_memory() // len(self.shards)
        return max(0, min(known["bytes_limit"], self.budget or known["bytes_limit"]) - known["bytes_in_use"])

    def arrays(self) -> Arrays:
        """With the adapter that is on."""
        layers = dict(self._layers)
        by_shard = zip(*(shard.loras(self.decoder) for shard in self.shards), strict=True)
        for (layer, linear, _), loras in zip(self.decoder.linears(), by_shard, strict=True):
            factors = {
                (start, stop): (
                    self.split(lora.down[:, index] * lora.scale for lora in loras),
                    self.split(lora.up[start:stop] for lora in loras),
                )
                for index, (start, stop) in enumerate(loras[0].spans if loras[0] else ())
            }
            layers[f"layers.{layer}.{linear}"] = layers[f"layers.{layer}.{linear}"] | {"lora": factors}
        tables = [own | self._changes(table) for own, table in zip(self._tables, self.tables, strict=True)]
        return Arrays(layers, self._slopes, tables, {})

    def _changes(self, table: TokenTable) -> dict[str, Array]:
        return (
            {} if table.change is None else {"changed": self.whole(table.changed), "change": self.whole(table.change)}
        )

    def _split_tables(self) -> None:
        matrices = {
            table: self.split((shard.rows_of(table.matrix, self.vocabulary) for shard in self.shards), self.dtype)
            for table in set(self.tables)
        }
        self._tables, self.has_new_tables = [{"matrix": matrices[table]} for table in self.tables], False
        if (bias := self.decoder.head.bias) is not None:
            self._tables[1]["bias"] = self.split(shard.rows_of(bias, self.vocabulary) for shard in self.shards)


class _Programs:
    """The first shard's decoder is traced, and stands for all."""

    def __init__(self, decoder: Decoder, mesh: Mesh) -> None:
        self.decoder, self.rotaries = decoder, list(dict.fromkeys(decoder.spec.rotary))
        self.modules = {name: module for name, module in decoder.named_modules() if isinstance(module, Norm | Linear)}
        specs = SPLIT, SPLIT, SPLIT, WHOLE, WHOLE, WHOLE
        self._on_each = jax.shard_map(self._shard, mesh=mesh, in_specs=specs, out_specs=(WHOLE, SPLIT), check_vma=False)
        whole, split = NamedSharding(mesh, WHOLE), NamedSharding(mesh, SPLIT)
        self.one_pass = jax.jit(self._pass, donate_argnums=1, out_shardings=(whole, split))
        self.loop = jax.jit(self._loop, donate_argnums=1, static_argnums=5, out_shardings=(whole, whole, split))

    def _shard(self, own: Any, slopes: Array, layers: Layers, by_position: Any, x: Array, rows: Rows) -> Any:
        decoder = self.decoder
        ops: Any = JaxOps({module: own[name] for name, module in self.modules.items()}, slopes)
        here = jax.tree.map(lambda table: table[rows.position], by_position)
        x += here.get("embedding", 0)
        x = ops.norm(x, decoder.embedding_norm) if decoder.spec.embedding_norm else x
        rotations = dict(zip(self.rotaries, here["rotations"], strict=True))
        x, layers = decoder.run_layers(x, ops, rows, rotations, layers)  # type: ignore[arg-type,assignment]
        return ops.norm(x, decoder.final_norm), layers

    def _pass(self, arrays: Arrays, layers: Layers, x: Array, rows: Rows) -> tuple[Array, Layers]:
        hidden, layers = self._on_each(arrays.layers, arrays.slopes, layers, arrays.by_position, x, rows)
        head = arrays.tables[1]
        logits = product("tw,vw->tv", hidden, head["matrix"]) + head.get("bias", 0)
        if "change" in head:
            logits = logits.at[:, head["changed"]].add(product("tw,vw->tv", hidden, head["change"]))
        return logits, layers

    def _embed(self, table: dict[str, Array], tokens: Array) -> Array:
        x = table["matrix"][tokens].astype(jnp.float32)
        if "change" in table:
            x += product("tc,cw->tw", tokens[:, None] == table["changed"], table["change"])
        return x * self.decoder.spec.embedding_scale

    def _loop(
        self, arrays: Arrays, layers: Layers, tokens: Array, first: Rows, counts: Array, choose: Choose, state: Any
    ) -> tuple[Array, Array, Layers]:
        """Each lane takes `counts` steps. After that it writes to the last slot, which nothing reads."""

        def advance(step: Array, carried: tuple[Any, ...]) -> tuple[Any, ...]:
            tokens, state, chosen, all_logits, layers = carried
            rows = first._replace(slot=first.slot + step, position=first.position + step)
            rows = jax.tree.map(partial(jnp.where, step < counts), rows, _idle(layers[0][0].shape[1]))
            logits, layers = self._pass(arrays, layers, self._embed(arrays.tables[0], tokens), rows)
            tokens, state = choose(logits, state, step)
            return tokens, state, chosen.at[:, step].set(tokens), all_logits.at[:, step].set(logits), layers

        results = jnp.zeros((LANES, STEPS), tokens.dtype), jnp.zeros((LANES, STEPS, len(arrays.tables[1]["matrix"])))
        return jax.lax.fori_loop(0, counts.max(), advance, (tokens, state, *results, layers))[2:]


class MeshCache(DecoderCache):
    """Its size is a power of two, with one slot more, so that it seldom has to compile again."""

    lanes_ahead, steps_ahead = LANES, STEPS

    def __init__(self, network: MeshNetwork) -> None:
        super().__init__(network.programs.decoder, torch.float32 if network.precision == "fp32" else torch.bfloat16)
        self._network, self._size, self._arrays = network, 0, dict[Hashable, Arrays]()

    def resize(self, slots: int, used: int) -> None:
        network, spec = self._network, self._decoder.spec
        if slots < self._size:
            return
        self._size, earlier = max(LEAST_SLOTS, 1 << (slots - 1).bit_length()) + 1, self._layers
        zeros = partial(jnp.zeros, dtype=network.dtype, device=NamedSharding(network.mesh, SPLIT))
        sizes = [(len(network.shards) * shape.kv_heads, self._size, shape.head_size) for shape in spec.attention]
        self._layers = [(zeros(size), zeros(size)) for size in sizes]
        if earlier:
            self._layers = jax.tree.map(lambda new, old: new.at[:, :used].set(old[:, :used]), self._layers, earlier)
        positions = torch.arange(min(self._size, spec.context_length))
        tables: dict[str, Any] = {"rotations": list(map(tuple, self._decoder.rotations(positions).values()))}
        tables |= {"embedding": self._decoder.embed_positions(positions).float()} if spec.positions else {}
        self._by_position = jax.tree.map(network.whole, tables)

    def copy(self, source: int, target: int, count: int) -> None:
        if source != target:
            origins = np.arange(self._size, dtype=np.int32)
            origins[target : target + count] = range(source, source + count)
            self._layers = _rearranged(self._layers, origins)

    def logits(self, x: Tensor, batch: Batch, adapter: Hashable) -> Tensor:
        rows, scored = self._rows(batch.layout, ROWS), batch.scored.numpy()
        given, found = np.pad(x.numpy(), ((0, -len(x) % ROWS), (0, 0))), [np.empty((0, self._network.vocabulary), "f")]
        for start in range(0, len(given), ROWS):
            own = given[start : start + ROWS], Rows(*rows[:, start : start + ROWS])
            logits, self._layers = self._network.programs.one_pass(self._arrays_for(adapter), self._layers, *own)
            if len(wanted := scored[scored // ROWS == start // ROWS] - start):
                found.append(np.asarray(logits)[wanted, : self._network.vocabulary])
        return torch.from_numpy(np.concatenate(found))

    def run_ahead(
        self, batch: Batch, adapter: Hashable, counts: list[int], choose: Choose, state: Any
    ) -> tuple[np.ndarray, np.ndarray]:
        """From one token for each lane: those that `choose` picks, [lanes, steps], and the logits that it was given."""
        tokens, steps = (np.pad(np.asarray(own, np.int32), (0, LANES - len(own))) for own in (batch.ids, counts))
        chosen, logits, self._layers = self._network.programs.loop(
            self._arrays_for(adapter),
            self._layers,
            tokens,
            Rows(*self._rows(batch.layout, LANES)),
            steps,
            choose,
            state,
        )
        return np.asarray(chosen), np.array(np.asarray(logits)[: len(counts), :, : self._network.vocabulary])

    def _arrays_for(self, adapter: Hashable) -> Arrays:
        if adapter not in self._arrays:
            self._arrays[adapter] = self._network.arrays()
        return self._arrays[adapter]._replace(by_position=self._by_position)

    def _rows(self, layout: Layout, multiple: int) -> np.ndarray:
        """The fields of `Rows`, each padded with idle ones."""
        rows = [
            Rows(slot, position, one.key_start, one.prefix_start, one.prefix_stop)  # type: ignore[arg-type]
            for one in layout.segments
            for slot, position in zip(one.slots, one.positions, strict=True)
        ]
        return np.array([*rows, *itertools.repeat(_idle(self._size), -len(rows) % multiple)], np.int32).T


def _idle(slots: int) -> Rows:
    return Rows(slots - 1, 0, slots - 1, 0, 0)  # type: ignore[arg-type]


@partial(jax.jit, donate_argnums=0)
def _rearranged(layers: Layers, origins: Array) -> Layers:
    return jax.tree.map(lambda part: part[:, origins], layers)
