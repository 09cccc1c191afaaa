"""Defines the routes, and takes each request from its arrival through the queue to its response."""

import asyncio
import functools
import logging
import traceback
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from .._driver import CudaError
from ..llm import PromptTooLong, SchemaError, TemplateError
from .apis.chat_completions import ChatCompletion
from .apis.completions import Completion
from .apis.messages import Message, TokenCount
from .apis.reply import MOST_RUNNING, Reply
from .apis.responses import ModelResponse
from .errors import ANTHROPIC_PATH, ApiError, Json
from .guard import guarded
from .metrics import Metrics
from .record import CLIENT_LEFT, Recorder, record_of
from .served import Served
from .stream import Stream, encode

MOST_BODY_BYTES, MOST_OPEN_ANSWERS = 16 << 20, 1024
_SMALL_BODY_BYTES = 1 << 14  # A body this small is parsed in less time than handing it to a thread would take.
# Sending takes the GIL from the scheduler. So each answer pauses between sends, for longer as more answers are open,
# and sends more tokens at a time.
_ANSWERS_PER_MS_OF_PAUSE, _LONGEST_PAUSE = 4, 0.02
_REPLIES: dict[str, type[Reply]] = {
    "/v1/chat/completions": ChatCompletion,
    "/v1/completions": Completion,
    "/v1/responses": ModelResponse,
    ANTHROPIC_PATH: Message,
    f"{ANTHROPIC_PATH}/count_tokens": TokenCount,
}

_log = logging.getLogger("uvicorn.error")


class App:
    """Holds the ASGI app, `asgi`, and the state of its requests. `on_fault` is called once the model has failed.

    has_spare_files: whether the process can keep one more connection open, and still answer others.
    """

    def __init__(
        self, served: Served, key: str | None, on_fault: Callable[[], None], has_spare_files: Callable[[], bool]
    ) -> None:
        self._served, self._on_fault, self._has_spare_files = served, on_fault, has_spare_files
        self.open_answers = 0
        self.fault: BaseException | None = None
        self._ending: ApiError | None = None
        self._must_end = asyncio.Event()
        metrics = Metrics(served.model, served.name, lambda: self.open_answers)
        routes = [
            Route("/health", self._health),
            Route("/metrics", lambda request: metrics.response()),
            Route("/v1/models", self._models),
            Route("/v1/models/{id:path}", self._model),
            *(Route(path, functools.partial(self._post, kind), methods=["POST"]) for path, kind in _REPLIES.items()),
        ]
        app = Starlette(routes=routes, exception_handlers={HTTPException: _no_route, ApiError: _refuse})
        self.asgi = Recorder(guarded(app, key), metrics)

    def end_requests(self, error: ApiError) -> None:
        """Makes every open request, and any later one, fail with this error."""
        self._ending = self._ending or error
        self._must_end.set()

    async def _health(self, request: Request) -> Response:
        if failure := self._served.model.failure or self.fault:
            raise self._note_fault(failure)
        return JSONResponse({"status": "ok"})

    async def _models(self, request: Request) -> Response:
        return JSONResponse({"object": "list", "data": [self._description()]})

    async def _model(self, request: Request) -> Response:
        if request.path_params["id"] != self._served.name:
            raise ApiError(404, "there is no model of that name; see /v1/models", param="model", code="model_not_found")
        return JSONResponse(self._description())

    def _description(self) -> Json:
        served = self._served
        model = {"id": served.name, "object": "model", "created": served.created, "owned_by": "nvfp4"}
        return model | {"max_model_len": served.model.context}

    async def _post(self, kind: type[Reply], request: Request) -> ASGIApp:
        try:
            text = await _first(_read_body(request), self._end())
        except ClientDisconnect:
            return Response(status_code=CLIENT_LEFT)
        if not self._has_spare_files():
            raise ApiError(429, "the server has reached its limit of open connections")
        parse = kind.body_type.parse
        body = parse(text) if len(text) <= _SMALL_BODY_BYTES else await asyncio.to_thread(parse, text)
        return functools.partial(self._respond, kind(self._served, body, record_of(request.scope)))

    async def _respond(self, reply: Reply, scope: Scope, receive: Receive, send: Send) -> None:
        """Sends the response. If the client disconnects, its answers are closed and their places freed at once."""
        stream, record, failure = Stream(reply, send), record_of(scope), None
        self.open_answers += reply.unfinished
        try:
            if self.open_answers > MOST_OPEN_ANSWERS:
                raise ApiError(429, f"the server has reached its limit of {MOST_OPEN_ANSWERS:,} open answers")
            others = [stream.keep_alive()] if reply.body.stream else []
            last_events = await _first(self._answer(reply, stream), _disconnection(receive), self._end(), *others)
        except Exception as error:
            failure = self._classify(error)
        finally:
            self.open_answers -= reply.unfinished
            reply.close()
        if failure:
            record.fail(failure)
            if stream.has_started:
                await stream.fail(failure)
            else:
                await failure.response(scope["path"])(scope, receive, send)
        elif last_events is None:
            record.status = CLIENT_LEFT
        elif reply.body.stream:
            await stream.send(last_events, is_last=True)
        else:
            await Response(encode(reply.whole(last_events)), media_type="application/json")(scope, receive, send)

    async def _answer(self, reply: Reply, stream: Stream) -> list[Json]:
        """Runs the answers, and returns the events not yet sent, which without streaming are all of them."""
        try:
            await asyncio.to_thread(reply.start)
        except ValueError as error:
            raise self._as_refusal(error) from None
        kept: list[Json] = []

        async def keep(events: list[Json]) -> None:
            kept.extend(events)

        if reply.body.stream:
            await stream.start()
        await self._follow(reply, stream.send if reply.body.stream else keep)
        return kept + reply.end()

    async def _follow(self, reply: Reply, take: Callable[[list[Json]], Awaitable[None]]) -> None:
        """Passes the answers' events to `take`. At most MOST_RUNNING run at once, to leave room for other requests."""
        indices = iter(range(reply.unfinished))

        async def follow() -> None:
            for index in indices:
                async for events in await reply.choice(index):
                    if events:
                        await take(events)
                    if index not in reply.ended:
                        await asyncio.sleep(min(self.open_answers // _ANSWERS_PER_MS_OF_PAUSE / 1000, _LONGEST_PAUSE))
                reply.unfinished -= 1
                self.open_answers -= 1

        async with asyncio.TaskGroup() as tasks:
            for _ in range(min(reply.unfinished, MOST_RUNNING)):
                tasks.create_task(follow())

    async def _end(self) -> None:
        await self._must_end.wait()
        assert self._ending
        raise ApiError(self._ending.status, self._ending.message)

    def _as_refusal(self, error: ValueError) -> ApiError:
        """Converts the model's error to a 400. Its message may quote the request, so the log gets only its kind."""
        if isinstance(error, PromptTooLong):
            # Clients recognise a context overflow by this wording, and some parse the two counts.
            count = error.tokens if error.is_exact else f"at least {error.tokens}"
            message = f"prompt is too long: {count} tokens > {self._served.model.context} maximum"
            return ApiError(400, message, code="context_length_exceeded")
        reasons = {TemplateError: "the chat template refused the chat", SchemaError: "a schema cannot be enforced"}
        return ApiError(400, str(error), reason=reasons.get(type(error), "the model refused the prompt or an option"))

    def _classify(self, error: BaseException) -> ApiError:
        if isinstance(error, ExceptionGroup):
            return max(map(self._classify, error.exceptions), key=lambda each: each.status)
        if isinstance(error, ApiError):
            return error
        if isinstance(error, MemoryError):
            return ApiError(503, f"out of memory: {error}", reason="out of memory")
        if isinstance(error, CudaError) or self._served.model.failure:
            return self._note_fault(self._served.model.failure or error)
        # The message might quote a prompt, so it is not logged. The client gets it, unless it is an OSError's, which
        # may hold one of the server's paths.
        kind = type(error).__name__
        _log.error("a request failed with %s\n%s", kind, "".join(traceback.format_tb(error.__traceback__)))
        return ApiError(500, kind if isinstance(error, OSError) else str(error) or kind, reason=kind)

    def _note_fault(self, fault: BaseException) -> ApiError:
        self.fault = self.fault or fault
        part = "the GPU" if isinstance(self.fault, CudaError) else "the model"
        self.end_requests(error := ApiError(500, f"{part} has failed, and the server is stopping"))
        self._on_fault()
        return error


async def _read_body(request: Request) -> bytearray:
    """Reads a request's body, up to the size limit. Starlette's own limit would answer in plain text, not JSON."""
    body, declared = bytearray(), int(request.headers.get("content-length", 0))
    if declared <= MOST_BODY_BYTES:
        async for piece in request.stream():
            body += piece
            if len(body) > MOST_BODY_BYTES:
                break
    if max(declared, len(body)) > MOST_BODY_BYTES:
        raise ApiError(413, f"the body is longer than the limit of {MOST_BODY_BYTES:,} bytes")
    return body


async def _disconnection(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


async def _first(*coroutines: Coroutine[Any, Any, Any]) -> Any:
    """Returns the result of the coroutine that finishes first, and cancels the others."""
    tasks = list(map(asyncio.create_task, coroutines))
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        return next(each for each in tasks if each.done()).result()
    finally:
        for each in tasks:
            each.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


async def _refuse(request: Request, error: Any) -> Response:
    record_of(request.scope).fail(error)
    return error.response(request.scope["path"])


async def _no_route(request: Request, error: Any) -> Response:
    message = f"{error.detail}: {request.method} {request.scope['path']:.100}"
    return await _refuse(request, ApiError(error.status_code, message, reason=error.detail))
