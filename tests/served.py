"""A real server on a free port of this machine, in a thread."""

import queue
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import homespun


class _Control(homespun.Callbacks):
    def __init__(self):
        self.addresses, self.stopping = queue.Queue(), False

    def on_message(self, text):
        if found := re.search(r"http://\S+\d", text):
            self.addresses.put(found[0])

    def should_stop(self):
        return self.stopping


@contextmanager
def serving(model, **options):
    control = _Control()
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(homespun.serve, model, port=0, callbacks=control, **options)
        running.add_done_callback(lambda _: control.addresses.put(None))
        try:
            yield control.addresses.get(timeout=600) or running.result()
        finally:
            control.stopping = True
