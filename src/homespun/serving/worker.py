"""Runs the engine on a thread of its own, for requests that live on the event loop."""

import asyncio
import queue
import threading
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

from fastapi import Request
from fastapi.responses import StreamingResponse
from starlette.concurrency import run_in_threadpool

from homespun.generation.continuation import Continuation
from homespun.generation.engine import Engine
from homespun.generation.speculation import Draft
from homespun.serving.refusals import MOST_ANSWERS, RefusalError


@dataclass(eq=False)
class Job:
    """The answers to one request."""

    answers: Sequence[Continuation]
    streams: bool  # else it need not hear of each token
    moved: asyncio.Event = field(default_factory=asyncio.Event)

    async def finish(self) -> None:
        async for _ in self.updates():
            pass

    async def updates(self) -> AsyncIterator[list[bool]]:
        """Each tells which answers had ended before it came. An answer's error is raised."""
        ended = [False]
        while not all(ended):
            await self.moved.wait()
            self.moved.clear()
            ended = [bool(answer.finish_reason) for answer in self.answers]
            if error := next((answer.error for answer in self.answers if answer.error), None):
                raise RefusalError.of(error)
            yield ended


class Worker:
    def __init__(self, engine: Engine, draft: Draft | None, most_answers: int) -> None:
        self.draft, self._engine, self._most = draft, engine, most_answers
        self._orders: queue.SimpleQueue[tuple[Job, bool] | None] = queue.SimpleQueue()  # to begin, or to withdraw
        self._open: dict[Job, asyncio.Task[None]] = {}
        self._preparing = 0

    @property
    def load(self) -> int:
        return self._preparing + sum(not answer.finish_reason for job in self._open for answer in job.answers)

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        thread = threading.Thread(target=self._work, args=[asyncio.get_running_loop()], daemon=True)
        thread.start()
        yield
        self._orders.put(None)
        await run_in_threadpool(thread.join)

    async def begin(
        self, request: Request, count: int, prepare: Callable[[], list[Continuation]], streams: bool
    ) -> Job:
        """`prepare` makes `count` answers, off the event loop. They are withdrawn when their client leaves."""
        if count > (most := min(MOST_ANSWERS, self._most)):
            raise RefusalError(
                400, "bad_input", f"A request may ask for {most} answers, and this asks for {count:,}.", "n"
            )
        if self.load + count > self._most:
            raise RefusalError(
                503, "service_unavailable", f"The queue of {self._most} answers is full. Try again soon."
            )
        self._preparing += count
        try:
            job = Job(await run_in_threadpool(prepare), streams)
        finally:
            self._preparing -= count
        self._orders.put((job, True))
        self._open[job] = asyncio.create_task(self._watch(request, job))
        return job

    def withdraw(self, job: Job) -> None:
        self._orders.put((job, False))

    def dismiss_all(self) -> None:
        for job in self._open:
            for answer in job.answers:
                if not answer.finish_reason:
                    answer.error = RefusalError(503, "service_unavailable", "The server is stopping.")
            self.withdraw(job)

    async def _watch(self, request: Request, job: Job) -> None:
        """A server also reports a disconnection once its response is complete."""
        try:
            while (await request.receive())["type"] != "http.disconnect":
                pass
        finally:
            self.withdraw(job)
            del self._open[job]

    def _work(self, loop: asyncio.AbstractEventLoop) -> None:
        jobs: dict[Continuation, Job] = {}
        while True:
            moved: list[Continuation] = []
            while not self._orders.empty() or not (self._engine.busy or moved):
                if not (order := self._orders.get()):
                    return
                job, begins = order
                if begins:
                    jobs |= dict.fromkeys(job.answers, job)
                    self._engine.submit(job.answers)
                    continue
                for answer in job.answers:
                    answer.stop()
                    moved.append(answer)
            moved += self._step(jobs)
            woken = {jobs[one] for one in moved if one in jobs and (jobs[one].streams or one.finish_reason)}
            for answer in moved:
                if answer.finish_reason:
                    jobs.pop(answer, None)
            if woken:
                loop.call_soon_threadsafe(_wake, woken)

    def _step(self, jobs: dict[Continuation, Job]) -> list[Continuation]:
        try:
            return self._engine.step()
        except Exception as error:  # noqa: BLE001 - such as a lack of memory; later requests may fare better
            for answer in jobs:
                answer.fail(error)
            return list(jobs)


def event_stream(events: AsyncIterator[str]) -> StreamingResponse:
    return StreamingResponse(events, 200, {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}, "text/event-stream")


def _wake(jobs: set[Job]) -> None:
    for job in jobs:
        job.moved.set()
