"""The samplers in fixed shapes, so that a mesh can write several tokens without coming back to the host.

What they pick is only a guess: `samplers` is given the same logits and draws afterwards, and has the last word.
"""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from homespun.generation.continuation import Continuation
from homespun.settings import Sampling

NEVER = 2**30  # the age of a token that has not occurred
_KNOBS = (
    *("heat", "top_k", "top_p", "min_p", "top_a", "typical", "tail_free"),
    *("repetition_penalty", "repetition_range", "repetition_slope", "presence_penalty", "frequency_penalty"),
)


class State(NamedTuple):
    """A row for each lane. Logits beyond `biases` are those of padding."""

    knobs: dict[str, Array]  # [lanes, 1]
    uniforms: Array  # [lanes, steps]
    biases: Array  # [lanes, vocabulary]
    ages: Array  # of each token's newest place in the context
    counts: Array  # in the answer


def state_of(answers: Sequence[Continuation], lanes: int, steps: int, vocabulary: int) -> State:
    settings = [answer.settings for answer in answers] + [Sampling()] * (lanes - len(answers))
    knobs = {name: np.array([[getattr(own, name)] for own in settings], np.float32) for name in _KNOBS}
    uniforms, (biases, counts) = np.zeros((lanes, steps), np.float32), np.zeros((2, lanes, vocabulary), np.float32)
    ages = np.full((lanes, vocabulary), NEVER, np.int32)
    for lane, answer in enumerate(answers):
        uniforms[lane], biases[lane, len(answer.model.tokenizer) :] = answer.coming_draws(steps), -np.inf
        answer.restrict(biases[lane])
        np.minimum.at(ages[lane], answer.context[::-1], np.arange(len(answer.context)))
        np.add.at(counts[lane], answer.token_ids, 1)
    return State(knobs, uniforms, biases, ages, counts)  # type: ignore[arg-type]


@cache
def chooser(order: tuple[str, ...]) -> Callable[[Array, State, Array], tuple[Array, State]]:
    """The same function for the same order, since another would be compiled anew."""
    return partial(_choose, order)


def _choose(order: tuple[str, ...], logits: Array, state: State, step: Array) -> tuple[Array, State]:
    logits, knobs = logits[:, : state.biases.shape[1]] + state.biases, state.knobs
    for name in order:
        if name == "repetition":
            logits = _penalised(logits, state)
        for knob, off, sampler in _BY_NAME.get(name, ()):
            logits = _where_on(knobs[knob] != off, partial(sampler, knobs[knob]), logits)
    sums = jax.nn.softmax(logits).cumsum(axis=1)
    tokens = (sums > state.uniforms[:, step, None] * sums[:, -1:]).argmax(axis=1)
    is_chosen = jnp.arange(logits.shape[1]) == tokens[:, None]
    return tokens, state._replace(ages=jnp.where(is_chosen, 0, state.ages + 1), counts=state.counts + is_chosen)


def _where_on(is_on: Array, sampler: Callable[[Array], Array], logits: Array) -> Array:
    """No sort is done for a sampler that no lane has."""
    return jax.lax.cond(is_on.any(), lambda: jnp.where(is_on, sampler(logits), logits), lambda: logits)


def _penalised(logits: Array, state: State) -> Array:
    knobs = state.knobs
    span, slope = knobs["repetition_range"], knobs["repetition_slope"]
    u = 1 - 2 * state.ages / (span - 1)
    fading = jnp.where((span < 2) | (slope == 0), 1, (slope * u / (1 - abs(u) + slope * abs(u)) + 1) / 2)
    penalties = jnp.where(
        state.ages < jnp.where(span > 0, span, NEVER), 1 + (knobs["repetition_penalty"] - 1) * fading, 1
    )
    shifts = knobs["presence_penalty"] * (state.counts > 0) + knobs["frequency_penalty"] * state.counts
    return jnp.where(logits > 0, logits / penalties, logits * penalties) - shifts


def _keeping(is_kept: Array, logits: Array) -> Array:
    return jnp.where(is_kept, logits, -jnp.inf)


def _top_k(k: Array, logits: Array) -> Array:
    place = jnp.clip(logits.shape[1] - k.astype(int), 0, logits.shape[1] - 1)
    return _keeping(logits >= jnp.take_along_axis(logits.sort(axis=1), place, axis=1), logits)


def _cheapest(costs: Array, wanted: Array, logits: Array) -> Array:
    ordered, probabilities = jax.lax.sort((costs, jax.nn.softmax(logits)), num_keys=1)
    count = (probabilities.cumsum(axis=1) < wanted - 1e-7).sum(axis=1, keepdims=True)
    return _keeping(costs <= jnp.take_along_axis(ordered, count, axis=1, mode="clip"), logits)


def _typical(mass: Array, logits: Array) -> Array:
    surprises = -jax.nn.log_softmax(logits)
    entropy = (jnp.exp(-surprises) * jnp.minimum(surprises, 1e4)).sum(axis=1, keepdims=True)
    return _cheapest(abs(surprises - entropy), mass, logits)


def _min_p(share: Array, logits: Array) -> Array:
    return _keeping(jnp.exp(logits - logits.max(axis=1, keepdims=True)) >= jnp.minimum(share, 1), logits)


def _tail_free(z: Array, logits: Array) -> Array:
    curvature = abs(jnp.diff(jax.nn.softmax(logits).sort(axis=1)[:, ::-1], 2)).cumsum(axis=1)
    return _top_k(jnp.maximum(1, (curvature <= z * curvature[:, -1:]).sum(axis=1, keepdims=True)), logits)


def _temperature(heat: Array, logits: Array) -> Array:
    is_best = jnp.arange(logits.shape[1]) == logits.argmax(axis=1, keepdims=True)
    return jnp.where(heat < 1e-8, _keeping(is_best, logits), logits / heat)


_BY_NAME: dict[str, list[tuple[str, int, Callable[[Array, Array], Any]]]] = {  # the knob, and when it is off
    "top-k": [("top_k", 0, _top_k)],
    "top-a": [("top_a", 0, lambda a, logits: _min_p(a * jax.nn.softmax(logits).max(axis=1, keepdims=True), logits))],
    "top-p": [("top_p", 1, lambda p, logits: _cheapest(-logits, p, logits)), ("min_p", 0, _min_p)],
    "tail-free": [("tail_free", 1, _tail_free)],
    "typical": [("typical", 1, _typical)],
    "temperature": [("heat", 1, _temperature)],
}
