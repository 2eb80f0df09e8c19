"""OpenAI's interface. A whole response is a stream that was sent in one piece."""

import json
import secrets
import time
from collections.abc import AsyncIterator, Callable
from typing import Any

from fastapi import APIRouter, Request
from fastapi.responses import JSONResponse, Response

from homespun.generation.constraints import Vocabulary
from homespun.generation.continuation import Continuation, Logprob
from homespun.generation.generate import begin
from homespun.serving.catalog import Catalog
from homespun.serving.openai_requests import ChatRequest, CompletionRequest
from homespun.serving.refusals import RefusalError, read_body
from homespun.serving.worker import Job, Worker, event_stream

Json = dict[str, Any]
_LEAST_LOGPROB = -9999.0  # JSON has no infinity


class _Choice:
    """Turns what one answer has gained since the last time into a choice of a completion."""

    def __init__(self, index: int, answer: Continuation, body: Any) -> None:
        self.index, self.answer, self.body = index, answer, body
        self._pieces = self._logprobs = self._offset = 0
        self.begun = self.closed = False

    def take(self, ended: bool) -> Json | None:
        pieces, logprobs = self.answer.pieces[self._pieces :], self.answer.logprobs[self._logprobs :]
        if self.closed or not (pieces or ended):
            return None
        self._pieces, self._logprobs = self._pieces + len(pieces), self._logprobs + len(logprobs)
        choice = {
            "index": self.index,
            "logprobs": None if self.answer.settings.logprobs is None else self.logprobs(logprobs),
            "finish_reason": self.answer.finish_reason if ended else None,
        } | self.content("".join(pieces), ended)
        self.begun, self.closed = True, ended
        return choice

    def content(self, text: str, ended: bool) -> Json:
        if self.body.echo and not self.begun:
            prompt = self.body.prompts[self.index // self.answer.settings.n]
            text = (prompt if isinstance(prompt, str) else self.answer.model.decode(prompt)) + text
        return {"text": text}

    def logprobs(self, entries: list[Logprob]) -> Json:
        offsets = []
        for entry in entries:
            offsets.append(self._offset)
            self._offset += len(entry.token)
        return {
            "tokens": [entry.token for entry in entries],
            "token_logprobs": [max(entry.logprob, _LEAST_LOGPROB) for entry in entries],
            "top_logprobs": [
                {other.token: max(other.logprob, _LEAST_LOGPROB) for other in entry.top[::-1]} for entry in entries
            ],
            "text_offset": offsets,
        }


class _ChatChoice(_Choice):
    def __init__(self, index: int, answer: Continuation, body: ChatRequest) -> None:
        super().__init__(index, answer, body)
        self._reader = body.call_reader(answer.model)

    def content(self, text: str, ended: bool) -> Json:
        text = self._reader.add(text)
        rest, calls = self._reader.finish() if ended else ("", [])
        message: Json = {} if self.begun else {"role": "assistant"}
        message["content"] = text + rest or (None if calls else "")
        if calls:
            message["tool_calls"] = (
                [call | {"index": place} for place, call in enumerate(calls)] if self.body.stream else calls
            )
        return {"delta" if self.body.stream else "message": message} | (
            {"finish_reason": "tool_calls"} if calls else {}
        )

    def logprobs(self, entries: list[Logprob]) -> Json:
        def described(entry: Logprob) -> Json:
            spelt = entry.token.encode()
            if "\ufffd" in entry.token:  # a part of a character
                spelt = Vocabulary.of(self.answer.model.tokenizer).bytes_of(entry.token_id)
            return {"token": entry.token, "logprob": max(entry.logprob, _LEAST_LOGPROB), "bytes": list(spelt)}

        return {"content": [described(one) | {"top_logprobs": list(map(described, one.top))} for one in entries]}


def routes(catalog: Catalog, worker: Worker) -> APIRouter:
    router, started = APIRouter(prefix="/v1"), int(time.time())

    def card(name: str) -> Json:
        model = catalog.find(name)
        own = {"parent": None if name == catalog.base else catalog.base, "max_model_len": model.context_length}
        own["chat"] = model.prompting.is_chat
        return {"id": name, "object": "model", "created": started, "owned_by": "homespun"} | own

    @router.get("/models")
    async def models() -> Json:
        return {"object": "list", "data": list(map(card, catalog.models))}

    @router.get("/models/{name:path}")
    async def model(name: str) -> Json:
        return card(name)

    @router.post("/completions")
    async def completions(request: Request) -> Response:
        body = await read_body(request, CompletionRequest)
        return await answer(request, body, len(body.prompts), "cmpl", "text_completion", _Choice)

    @router.post("/chat/completions")
    async def chat_completions(request: Request) -> Response:
        body = await read_body(request, ChatRequest)
        return await answer(request, body, 1, "chatcmpl", "chat.completion" + ".chunk" * bool(body.stream), _ChatChoice)

    async def answer(
        request: Request, body: CompletionRequest | ChatRequest, prompts: int,
        prefix: str, kind: str, choice: Callable[..., _Choice],
    ) -> Response:  # fmt: skip
        model = catalog.find(body.model)

        def prepare() -> list[Continuation]:
            encoded, settings = body.prepare(model)
            return [answer for ids in encoded for answer in begin(model, ids, settings, draft=worker.draft)]

        job = await worker.begin(request, prompts * (body.n or 1), prepare, bool(body.stream))
        choices = [choice(index, answer, body) for index, answer in enumerate(job.answers)]
        head = {"id": f"{prefix}-{secrets.token_hex(12)}", "object": kind, "created": int(time.time())}
        head["model"] = body.model or catalog.default
        if body.stream:
            with_usage = bool(body.stream_options and body.stream_options.include_usage)
            return event_stream(_events(job, choices, head, with_usage))
        await job.finish()
        return JSONResponse(head | {"choices": [one.take(ended=True) for one in choices], "usage": _usage(job)})

    return router


async def _events(job: Job, choices: list[_Choice], head: Json, with_usage: bool) -> AsyncIterator[str]:
    try:
        async for ended in job.updates():
            fresh = filter(None, map(_Choice.take, choices, ended))
            if events := "".join(_event(head | {"choices": [choice]}) for choice in fresh):
                yield events
        if with_usage:
            yield _event(head | {"choices": [], "usage": _usage(job)})
    except RefusalError as refusal:
        yield _event(refusal.for_openai())
    yield "data: [DONE]\n\n"


def _event(content: Json) -> str:
    return f"data: {json.dumps(content)}\n\n"


def _usage(job: Job) -> Json:
    prompt = sum(answer.prompt_tokens for answer in job.answers[:: job.answers[0].settings.n])
    completion = sum(len(answer.token_ids) for answer in job.answers)
    return {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}
