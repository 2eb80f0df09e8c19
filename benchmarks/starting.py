"""How long the commands take to show something, with warm caches.

python -m benchmarks.starting
"""

import shutil
import subprocess
import sys
import time
from pathlib import Path
from statistics import median

COMMANDS = [["--help"], ["generate", "HuggingFaceTB/SmolLM2-135M-Instruct", "Where is Lisbon?", "--max-tokens", "8"]]


def seconds_to_first_byte(arguments):
    program, started = shutil.which("homespun", path=Path(sys.executable).parent), time.perf_counter()
    with subprocess.Popen([program, *arguments], stdout=subprocess.PIPE) as process:
        assert process.stdout.read(1)
        seconds = time.perf_counter() - started
        process.communicate()
    return seconds


if __name__ == "__main__":
    for command in COMMANDS:
        times = [seconds_to_first_byte(command) for _ in range(6)][1:]
        print(f"{command[0]:<9} {median(times):.2f} s ({min(times):.2f} to {max(times):.2f})")
