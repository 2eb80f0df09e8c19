"""Processes that start in an instant, because their parent has imported everything, and that may be mistreated."""

import multiprocessing
import resource
import signal
from concurrent.futures import ProcessPoolExecutor

import psutil

import homespun

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["children", "homespun.training.train", "homespun.exporting.export"])


def call(name, arguments, options):
    getattr(homespun, name)(*arguments, **options)


def start(name, *arguments, **options):
    (process := CONTEXT.Process(target=call, args=(name, arguments, options))).start()
    return process


def _call_within(more_memory, file_bytes, *job):
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_CPU, (60, 60))  # of the processor's own time, so that a hang fails
    if more_memory:
        resource.setrlimit(resource.RLIMIT_DATA, [psutil.Process().memory_info().data + more_memory] * 2)
    if file_bytes:
        resource.setrlimit(resource.RLIMIT_FSIZE, [file_bytes] * 2)
    call(*job)


def call_limited(name, *arguments, more_memory=None, file_bytes=None, **options):
    """Raises what it raises."""
    with ProcessPoolExecutor(1, CONTEXT) as pool:
        pool.submit(_call_within, more_memory, file_bytes, name, arguments, options).result()
