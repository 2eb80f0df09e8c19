"""The processes that train together. All run the same code, and the leader alone reads the data and has the folder."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor

from homespun.callbacks import Callbacks
from homespun.data.examples import Examples
from homespun.data.packing import micro_batches, pack
from homespun.data.samples import Example
from homespun.errors import HomespunError, RunError, SettingsError
from homespun.evaluation.loss import mean_loss
from homespun.model import group
from homespun.model.batch import Batch
from homespun.model.devices import find_device
from homespun.model.gathering import is_spread, own_part
from homespun.model.network import Network
from homespun.processes import Crew, loopback_only
from homespun.settings import TrainSettings

ADDED_AT_ONCE = 2**24  # entries of small gradients that go in one message


@dataclass(frozen=True)
class Team:
    rank: int = 0
    size: int = 1
    neighbours: int = 1  # processes on this machine
    in_step: bool = False  # weights are spread, so each pass needs every process

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def share[Result](self, make: Callable[[], Result]) -> Result:
        """The leader makes it, and all get it."""
        box = [make() if self.leads else None]
        if self.size > 1:
            dist.broadcast_object_list(box, src=0, device=torch.device("cpu"))
        return cast(Result, box[0])

    def sum(self, *values: float) -> list[float]:
        totals = torch.tensor(values, dtype=torch.float64)
        if self.size > 1:
            dist.all_reduce(totals)
        return totals.tolist()

    def any(self, *flags: object) -> list[bool]:
        return [total > 0 for total in self.sum(*map(bool, flags))]

    def passes(self, examples: Sequence[Example], tokens: int) -> list[tuple[Batch, bool]]:
        """This process's, and whether each counts. If it is `in_step`, idle passes make up its number."""
        shares: list[list[Example]] = [[] for _ in range(self.size)]
        loads = [0] * self.size
        for example in sorted(examples, key=lambda example: -len(example.ids)):
            shares[lightest := loads.index(min(loads))].append(example)
            loads[lightest] += len(example.ids)
        wanted = shares if self.in_step else [shares[self.rank]]
        batches = [micro_batches(share, tokens) if share else [] for share in wanted]
        own, shortest = batches[self.rank * self.in_step], min(examples, key=lambda example: len(example.ids))
        idle = [(pack([shortest]), False) for _ in range(max(map(len, batches)) - len(own))]
        return [(batch, True) for batch in own] + idle

    def mean_loss(self, network: Network, examples: Examples, callbacks: Callbacks) -> float:
        if self.in_step or self.size == 1:
            return mean_loss(network, examples, callbacks)
        own = examples.select(slice(self.rank, None, self.size))
        return self.sum(mean_loss(network, own, callbacks) * own.targets if len(own) else 0)[0] / examples.targets

    def add_up(self, gradients: Sequence[Tensor]) -> float:
        """Gives the norm of their sums over all processes. Those that are spread have been added up already."""
        copies = [gradient for gradient in gradients if not is_spread(gradient)]
        for bundle in _bundles(copies) if self.size > 1 else ():
            dist.all_reduce(flat := torch.cat([gradient.flatten() for gradient in bundle]))
            for gradient, total in zip(bundle, flat.split([one.numel() for one in bundle]), strict=True):
                gradient.copy_(total.view_as(gradient))
        parts = [own_part(gradient) for gradient in gradients if is_spread(gradient)]
        norm = torch.nn.utils.get_total_norm(copies).item()
        return (norm**2 + self.sum(torch.nn.utils.get_total_norm(parts).item() ** 2)[0]) ** 0.5 if parts else norm


ALONE = Team()


def _bundles(tensors: list[Tensor]) -> Iterator[list[Tensor]]:
    bundle, size = [], 0
    for tensor in tensors:
        bundle.append(tensor)
        if (size := size + tensor.numel()) >= ADDED_AT_ONCE or tensor is tensors[-1]:
            yield bundle
            bundle, size = [], 0


Job = Callable[[TrainSettings, Team], Any]


def count_processes(settings: TrainSettings) -> tuple[int, int]:
    """In all, and on this machine."""
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        return settings.devices or 1, settings.devices or 1
    size = int(os.environ["WORLD_SIZE"])
    if settings.devices not in (None, size):
        raise SettingsError(f"torchrun has started {size} processes, and --devices asks for {settings.devices}.")
    return size, int(os.environ["LOCAL_WORLD_SIZE"])


def in_a_team[Result](job: Callable[[TrainSettings, Team], Result], follow: Job, settings: TrainSettings) -> Result:
    """Runs `job` here, with the others that torchrun started or with new ones, which run `follow`."""
    size, neighbours = count_processes(settings)
    if size == 1 and not settings.fsdp:
        return job(settings, ALONE)
    names, crew = group.device_names(settings.device, neighbours, "--devices"), None
    with ExitStack() as stack:
        if "TORCHELASTIC_RUN_ID" in os.environ:
            rank, name = int(os.environ["RANK"]), names[int(os.environ["LOCAL_RANK"])]
        else:
            rank, name, threads = 0, names[0], group.threads_for(size)
            stack.enter_context(_as_one_of_several(threads))
            crew = Crew(range(1, size), threads, on_loss=_abort)
            stack.callback(crew.close)
            crew.start(_Follower, names)
            crew.results()  # one that cannot even start would be waited for in vain
            crew.tell("follow", follow, settings)
        try:
            if crew or not dist.is_initialized():
                group.join(find_device(name), rank, size, crew.meeting if crew else None)
                stack.callback(lambda: dist.destroy_process_group() if dist.is_initialized() else None)
            return _to_the_end(job, settings, name, Team(rank, size, neighbours))
        except RuntimeError as error:
            if size == 1 or not (cause := crew.loss() if crew else _lost_touch(error)):
                raise
            raise RunError(f"{cause} The same command goes on from the last checkpoint.") from error


class _Follower:
    def __init__(self, rank: int, meeting: Path, names: list[str]) -> None:
        self._team, self._name = Team(rank, len(names), len(names)), names[rank]
        self._join = partial(group.join, find_device(self._name), rank, len(names), meeting)

    def follow(self, job: Job, settings: TrainSettings) -> None:
        self._join()
        _to_the_end(job, settings, self._name, self._team)


def _to_the_end[Result](
    job: Callable[[TrainSettings, Team], Result], settings: TrainSettings, device: str, team: Team
) -> Result:
    result = job(TrainSettings.of(settings, {"device": device}), team)
    dist.barrier()  # or the first to leave would cut off another's last message
    return result


def _lost_touch(error: RuntimeError) -> HomespunError | None:
    is_lost = isinstance(error, dist.DistError) or "gloo" in str(error).lower()
    return RunError("Another process of this run has ended, or cannot be reached.") if is_lost else None


def _abort() -> None:
    """NCCL would wait for a dead process for as long as for a slow one."""
    if dist.is_initialized() and "nccl" in dist.get_backend():
        dist.distributed_c10d._abort_process_group()


@contextmanager
def _as_one_of_several(threads: int) -> Iterator[None]:
    if dist.is_initialized():
        raise SettingsError("This process is in a torch.distributed group already, so it cannot start --devices.")
    before, wanted = torch.get_num_threads(), loopback_only()
    earlier = {name: os.environ[name] for name in wanted.keys() & os.environ.keys()}
    try:
        os.environ.update(wanted)
        torch.set_num_threads(threads)
        yield
    finally:
        torch.set_num_threads(before)
        for name in wanted:
            del os.environ[name]
        os.environ.update(earlier)
