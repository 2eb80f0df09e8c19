"""Helper processes on this machine: they are called over their pipes, and none outlives the others or its owner."""

import importlib
import os
import pickle
import queue
import subprocess
import sys
import tempfile
import threading
import traceback
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

import psutil

from homespun.errors import HomespunError, RunError

PATIENCE = 5  # seconds for which a process that has lost the others may still say why


class Crew:
    """Each process makes an object by `job(rank, meeting, ...)`, whose methods can then be called."""

    def __init__(self, ranks: range, threads: int, on_loss: Callable[[], None] = lambda: None) -> None:
        self._folder = tempfile.TemporaryDirectory(prefix="homespun-", ignore_cleanup_errors=True)
        self.meeting = Path(self._folder.name) / "meeting"  # a private file, where a port would be open to all
        environment = os.environ | loopback_only() | {"OMP_NUM_THREADS": str(threads), "MKL_NUM_THREADS": str(threads)}
        self._processes = {
            rank: subprocess.Popen(
                [sys.executable, "-P", "-m", __name__], stdin=subprocess.PIPE, stdout=subprocess.PIPE,
                env=environment | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
                start_new_session=True,  # Ctrl-C is for the owner to handle
            )
            for rank in ranks
        }  # fmt: skip
        self._replies: queue.SimpleQueue[tuple[int, Any]] = queue.SimpleQueue()
        self._lost: list[HomespunError] = []
        self.close = weakref.finalize(self, _end, list(self._processes.values()))
        for rank, process in self._processes.items():
            watched = rank, process, self._replies, self._lost, self.close, on_loss
            threading.Thread(target=_listen, args=watched, daemon=True).start()

    def start(self, job: Callable[..., Any], *arguments: Any) -> None:
        for rank in self._processes:
            self._send(rank, (job.__module__, job.__qualname__, (rank, self.meeting, *arguments)))

    def tell(self, method: str, *arguments: Any, each: Sequence[Any] = ()) -> None:
        """`each` has one more argument for every process. It does not wait."""
        for index, rank in enumerate(self._processes):
            self._send(rank, (method, (*arguments, *each[index : index + 1])))

    def _send(self, rank: int, message: object) -> None:
        with suppress(OSError, ValueError):  # it has ended, which `results` will say
            _write(message, self._processes[rank].stdin)

    def results(self) -> list[Any]:
        results: dict[int, Any] = {}
        while len(results) < len(self._processes) and not self._lost:
            results.update([self._replies.get()])
        if self._lost:
            raise self._lost[0]
        return [results[rank] for rank in self._processes]

    def loss(self) -> HomespunError | None:
        """Why the first process ended, if one has or is about to."""
        with suppress(queue.Empty):
            while not self._lost:
                self._replies.get(timeout=PATIENCE)
        return self._lost[0] if self._lost else None


def loopback_only() -> dict[str, str]:
    """Left to themselves, gloo and NCCL listen on the network."""
    names = [name for name, found in psutil.net_if_addrs().items() if any(one.address == "127.0.0.1" for one in found)]
    return dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), names[0]) if names else {}


def _listen(
    rank: int, process: subprocess.Popen[bytes], replies: queue.SimpleQueue[tuple[int, Any]],
    lost: list[HomespunError], close: weakref.finalize, on_loss: Callable[[], None],
) -> None:  # fmt: skip
    assert process.stdout
    reply = None
    with process.stdout, suppress(EOFError, pickle.UnpicklingError):
        while not isinstance(reply := pickle.load(process.stdout), HomespunError):
            replies.put((rank, reply))
    if not isinstance(reply, HomespunError):
        status = process.wait()
        how = f"was killed by signal {-status}, as happens when memory runs out" if status < 0 else "has ended"
        reply = RunError(f"Process {rank} {how}.")
    lost.append(reply)
    replies.put((rank, None))
    if close.alive:
        close()
        on_loss()


def _end(processes: list[subprocess.Popen[bytes]]) -> None:
    for process in processes:
        process.kill()
    for process in processes:
        process.wait()
        with suppress(OSError):
            process.stdin.close()  # type: ignore[union-attr]


def _write(message: object, pipe: IO[bytes] | None) -> None:
    assert pipe
    pipe.write(pickle.dumps(message, pickle.HIGHEST_PROTOCOL))
    pipe.flush()


def _work() -> None:
    replies, orders = os.fdopen(os.dup(1), "wb"), queue.SimpleQueue[Any]()
    os.dup2(2, 1)  # libraries print

    def read() -> None:
        try:
            while True:
                orders.put(pickle.load(sys.stdin.buffer))
        except EOFError:
            pass  # the owner is gone
        except Exception:  # noqa: BLE001 - nobody else would show it
            traceback.print_exc()
        os._exit(1)

    threading.Thread(target=read, daemon=True).start()
    try:
        module, name, arguments = orders.get()
        worker, result = getattr(importlib.import_module(module), name)(*arguments), None
        while True:
            _write(result, replies)
            method, arguments = orders.get()
            result = getattr(worker, method)(*arguments)
    except KeyboardInterrupt:
        pass  # its owner has been interrupted too, and says so
    except HomespunError as error:
        _write(error, replies)
    except Exception as error:  # noqa: BLE001 - the owner reports it
        _write(RunError(f"A helper process failed: {type(error).__name__}: {error}"), replies)
    os._exit(1)


if __name__ == "__main__":
    _work()
