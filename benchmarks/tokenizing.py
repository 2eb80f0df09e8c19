"""Prepares a large text, and sets the time beside that of the tokenizer library alone.

    python -m benchmarks.tokenizing TEXT [MEGABYTES]

The text is repeated to that size. The library is timed on a sample before and after, in its best batch size.
"""

import os
import sys
import tempfile
import time
from pathlib import Path
from statistics import mean

import tokenizers

import homespun
from homespun.formats.hub import Source
from homespun.machine import peak_memory_mb
from homespun.settings import HubSettings

MODEL = "HuggingFaceTB/SmolLM2-135M"
SAMPLE_BYTES = 20_000_000


def library_speed(text):
    backend = tokenizers.Tokenizer.from_file(str(Source.find(MODEL, HubSettings()).folder / "tokenizer.json"))
    sample, speeds = text * -(-SAMPLE_BYTES // len(text)), []
    for size in (2**11, 2**15):
        pieces, started = (
            [sample[start : start + size] for start in range(0, len(sample), size)],
            time.perf_counter(),
        )
        for start in range(0, len(pieces), 2**22 // size):
            backend.encode_batch_fast(pieces[start : start + 2**22 // size])
        speeds.append(len(sample.encode()) / 1e6 / (time.perf_counter() - started))
    return max(speeds)


def main(source, megabytes="1000"):
    text = Path(source).read_text("utf-8")
    with tempfile.TemporaryDirectory() as folder:
        os.environ["XDG_CACHE_HOME"], path = folder, Path(folder) / "large.txt"
        with path.open("wb") as file:
            while file.tell() < int(megabytes) * 1e6:
                file.write(text.encode())
        before, times = library_speed(text), []
        for _ in range(2):
            started = time.perf_counter()
            result = homespun.preview(MODEL, path)
            times.append(time.perf_counter() - started)
        speed, library = path.stat().st_size / 1e6 / times[0], mean([before, library_speed(text)])
    print(
        f"{result.tokens:,} tokens in {times[0]:.0f} s, and {times[1]:.1f} s from the cache; "
        f"{peak_memory_mb():,.0f} MB at most"
    )
    print(f"{speed:.2f} MB/s, which is {speed / library:.0%} of the library's {library:.2f} MB/s")


if __name__ == "__main__":
    main(*sys.argv[1:])
