"""llama.cpp as a peer: a lean loop over its C interface."""

import ctypes
import time

import llama_cpp as llama
import numpy as np

from homespun.generation.speculation import Speculator

CONTEXT = 1024  # for each stream
_silence = llama.llama_log_callback(lambda *_: None)


class LlamaPeer:
    def __init__(self, path, threads, streams, flash):
        llama.llama_log_set(_silence, ctypes.c_void_p())
        llama.llama_backend_init()
        model = llama.llama_model_load_from_file(str(path).encode(), llama.llama_model_default_params())
        options = llama.llama_context_default_params()
        options.n_threads = options.n_threads_batch = threads
        options.n_ctx, options.n_seq_max, options.flash_attn_type = streams * CONTEXT, streams, int(flash)
        self.context, self.batch = llama.llama_init_from_model(model, options), llama.llama_batch_init(2048, 0, 1)
        self.memory = llama.llama_get_memory(self.context)
        self.vocabulary = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(model))

    def logits(self, rows):
        """Each row is a stream, a position, a token, and whether its logits are wanted."""
        batch = self.batch
        batch.n_tokens = len(rows)
        for index, (stream, position, token, wanted) in enumerate(rows):
            batch.token[index], batch.pos[index], batch.logits[index] = token, position, wanted
            batch.n_seq_id[index], batch.seq_id[index][0] = 1, stream
        assert llama.llama_decode(self.context, batch) == 0
        pointers = [llama.llama_get_logits_ith(self.context, index) for index, row in enumerate(rows) if row[3]]
        return [np.ctypeslib.as_array(pointer, [self.vocabulary]) for pointer in pointers]

    def all_logits(self, ids):
        llama.llama_memory_clear(self.memory, False)
        return np.stack(self.logits([(0, position, token, True) for position, token in enumerate(ids)]))

    def run(self, prompts, count, speculate):
        """Greedily. Gives the seconds up to the first tokens and after them, and the answers."""
        llama.llama_memory_clear(self.memory, False)
        contexts, started = [list(prompt) for prompt in prompts], time.perf_counter()
        rows = [
            (at, place, token, place == len(ids) - 1)
            for at, ids in enumerate(prompts)
            for place, token in enumerate(ids)
        ]
        for context, logits in zip(contexts, self.logits(rows), strict=True):
            context.append(int(logits.argmax()))
        read, speculator = time.perf_counter(), Speculator(contexts[0], None)
        while (room := len(prompts[0]) + count - len(contexts[0])) > 0:
            if speculate:
                self._speculate(contexts[0], speculator, room)
                continue
            rows = [(stream, len(context) - 1, context[-1], True) for stream, context in enumerate(contexts)]
            for context, logits in zip(contexts, self.logits(rows), strict=True):
                context.append(int(logits.argmax()))
        answers = [context[len(prompt) :] for prompt, context in zip(prompts, contexts, strict=True)]
        return read - started, time.perf_counter() - read, answers

    def _speculate(self, context, speculator, room):
        """With homespun's own guesses, so that only the passes differ."""
        guesses, before = speculator.guess(min(15, room - 1), 0.5), len(context)
        rows = [(0, place, token, True) for place, token in enumerate([context[-1], *guesses], before - 1)]
        for logits, guess in zip(self.logits(rows), [*guesses, None], strict=True):
            context.append(int(logits.argmax()))
            if context[-1] != guess:
                break
        speculator.learn(len(guesses), len(context) - before - 1)
        llama.llama_memory_seq_rm(self.memory, 0, len(context) - 1, -1)
