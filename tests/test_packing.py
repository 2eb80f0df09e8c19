"""Properties of packing, for examples into batches and for values into words."""

import numpy as np
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from homespun.data.packing import micro_batches
from homespun.data.samples import Example
from homespun.formats import bit_packing

TOKENS = st.lists(st.tuples(st.integers(0, 2), st.booleans()), max_size=12)


def example_of(tokens):
    ids, trained = zip((0, False), *tokens, (1, True), strict=True)
    return Example(np.array(ids), np.array(trained))


@settings(max_examples=200, derandomize=True, deadline=None)
@given(st.lists(st.integers(0, 2), max_size=6), st.lists(TOKENS, min_size=1, max_size=7), st.integers(1, 40))
def test_each_target_is_packed_once_and_sees_just_what_came_before_it(opening, rests, most):
    examples = [example_of([(token, False) for token in opening] + rest) for rest in rests]
    wanted = [ids[: place + 1].tolist() for ids, trained in examples for place in np.flatnonzero(trained)]
    found = []
    for batch in micro_batches(examples, most):
        assert len(batch.ids) <= max(most, *(len(example.ids) - 1 for example in examples))
        for row, target in zip(batch.scored.tolist(), batch.targets.tolist(), strict=True):
            [segment] = (one for one in batch.layout.segments if one.start <= row < one.stop)
            seen = [slot for slot in segment.seen_slots().tolist() if slot <= row]
            assert batch.layout.positions[seen].tolist() == list(range(len(seen)))
            found.append([*batch.ids[seen].tolist(), target])
    assert sorted(found) == sorted(wanted)


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.sampled_from([2, 3, 4, 8]), st.integers(1, 3), st.integers(0, 2**32))
def test_packed_words_spell_one_long_number_and_unpack_again(bits, periods, seed):
    values = torch.tensor(np.random.default_rng(seed).integers(2**bits, size=(32 * periods, 2)), dtype=torch.uint8)
    words = bit_packing.pack(values, bits)
    for column, packed in zip(values.T.tolist(), words.T.numpy(), strict=True):
        number = sum(value << (bits * place) for place, value in enumerate(column))
        assert int.from_bytes(packed.astype("<i4").tobytes(), "little") == number
    assert torch.equal(bit_packing.unpack(words, bits), values)
