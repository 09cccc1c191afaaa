"""The routes, the queue and the life of a request, on Starlette and uvicorn."""

import asyncio
import functools
import json
import logging
import socket
import traceback
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from typing import Any

import uvicorn
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from .._driver import CudaError
from ..llm import Model, PromptTooLong
from .chat import Chat
from .completions import Completion
from .errors import ApiError, Json
from .guard import Guard, is_loopback
from .reply import Reply, Served

MOST_BODY_BYTES, MOST_OPEN_ANSWERS = 16 << 20, 1024
# Sending takes the GIL from the scheduler. So as more answers are open, each sends more of its tokens at a time.
_ANSWERS_FOR_A_MILLISECOND, _LONGEST_PAUSE = 4, 0.02
_SECONDS_AFTER_A_FAULT = 3  # for clients to take their errors
_STREAM_HEADERS = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")]

_encode = json.JSONEncoder(separators=(",", ":"), allow_nan=False).encode
_log = logging.getLogger("uvicorn.error")


class Server:
    """It serves `listener` from `run`, until a signal, `stop` or a fault of the GPU."""

    def __init__(self, model: Model, name: str, listener: socket.socket, key: str | None = None) -> None:
        self._served, self._listener = Served(model, name), listener
        self.open_answers = 0
        self._fault: CudaError | None = None
        self._has_failed = asyncio.Event()
        routes = [
            Route("/health", self._health),
            Route("/v1/models", self._models),
            Route("/v1/chat/completions", functools.partial(self._post, Chat), methods=["POST"]),
            Route("/v1/completions", functools.partial(self._post, Completion), methods=["POST"]),
        ]
        app = Starlette(routes=routes, exception_handlers={HTTPException: _no_route})
        guarded = Guard(app, key, is_loopback(listener.getsockname()[0]))
        config = uvicorn.Config(
            guarded,
            loop="asyncio",  # these are named so that nothing depends on what else is installed
            http="h11",
            ws="none",
            lifespan="off",
            log_level="warning",
            access_log=False,
            timeout_keep_alive=75,  # longer than a load balancer's, or it would send into a connection that is closing
        )
        self._uvicorn = uvicorn.Server(config)

    def run(self) -> None:
        self._uvicorn.run([self._listener])
        if self._fault:
            raise self._fault

    def stop(self) -> None:
        """Open requests finish first."""
        self._uvicorn.should_exit = True

    async def _health(self, request: Request) -> Response:
        return _after_a_fault().response() if self._fault else JSONResponse({"status": "ok"})

    async def _models(self, request: Request) -> Response:
        served = self._served
        model = {"id": served.name, "object": "model", "created": served.created, "owned_by": "nvfp4"}
        return JSONResponse({"object": "list", "data": [model | {"max_model_len": served.model.context}]})

    async def _post(self, kind: type[Reply], request: Request) -> ASGIApp:
        try:
            body = kind.body_type.parse(await _read_body(request))
        except ApiError as error:
            return error.response()
        except ClientDisconnect:
            return Response(status_code=400)
        return functools.partial(self._respond, kind(self._served, body))

    async def _respond(self, reply: Reply, scope: Scope, receive: Receive, send: Send) -> None:
        """The answers are closed, and their places freed, as soon as the client leaves."""
        stream = _Stream(send)
        self.open_answers += reply.body.answers
        try:
            if self.open_answers > MOST_OPEN_ANSWERS:
                raise ApiError(429, f"the server has reached its limit of {MOST_OPEN_ANSWERS:,} open answers")
            response = await _first(self._answer(reply, stream), _departure(receive), self._failure())
        except Exception as error:
            failure = self._classify(error)
            response = functools.partial(stream.fail, failure) if stream.has_started else failure.response()
        finally:
            self.open_answers -= reply.body.answers
            reply.close()
        if response:
            await response(scope, receive, send)

    async def _answer(self, reply: Reply, stream: "_Stream") -> ASGIApp | None:
        """A stream is sent from here, and a whole response is left to the caller."""
        try:
            await asyncio.to_thread(reply.start)
        except ValueError as error:
            code = "context_length_exceeded" if isinstance(error, PromptTooLong) else None
            raise ApiError(400, str(error), code=code) from None
        if not reply.body.stream:
            choices: list[list[Json]] = [[] for _ in reply.choices]

            async def keep(part: Json) -> None:
                choices[part["index"]].append(part)

            await self._follow_all(reply, keep)
            return Response(_encode(reply.whole(choices)), media_type="application/json")
        await stream.start()
        await self._follow_all(reply, lambda part: stream.send(reply.chunk([part])))
        if reply.body.stream_options.include_usage:
            await stream.send(reply.chunk([], has_usage=True))
        await stream.end()
        return None

    async def _follow_all(self, reply: Reply, take: Callable[[Json], Awaitable[None]]) -> None:
        async def follow(parts: AsyncIterator[Json]) -> None:
            async for part in parts:
                await take(part)
                if not part["finish_reason"]:
                    await asyncio.sleep(min(self.open_answers // _ANSWERS_FOR_A_MILLISECOND / 1000, _LONGEST_PAUSE))

        async with asyncio.TaskGroup() as tasks:
            for parts in reply.choices:
                tasks.create_task(follow(parts))

    async def _failure(self) -> None:
        await self._has_failed.wait()
        raise _after_a_fault()

    def _classify(self, error: BaseException) -> ApiError:
        if isinstance(error, ExceptionGroup):
            return max(map(self._classify, error.exceptions), key=lambda each: each.status)
        if isinstance(error, ApiError):
            return error
        if isinstance(error, MemoryError):
            return ApiError(503, f"out of memory: {error}")
        if isinstance(error, CudaError):
            self._fault, self._uvicorn.config.timeout_graceful_shutdown = self._fault or error, _SECONDS_AFTER_A_FAULT
            self._has_failed.set()
            self.stop()
            return _after_a_fault()
        # The message might quote a prompt, so only the client gets it.
        _log.error(
            "a request failed with %s\n%s", type(error).__name__, "".join(traceback.format_tb(error.__traceback__))
        )
        return ApiError(500, str(error) or type(error).__name__)


class _Stream:
    """Server-sent events."""

    def __init__(self, send: Send) -> None:
        self._send, self.has_started = send, False

    async def start(self) -> None:
        self.has_started = True
        await self._send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})

    async def send(self, event: Json) -> None:
        await self._send(
            {"type": "http.response.body", "body": f"data: {_encode(event)}\n\n".encode(), "more_body": True}
        )

    async def end(self) -> None:
        await self._send({"type": "http.response.body", "body": b"data: [DONE]\n\n"})

    async def fail(self, error: ApiError, *_: object) -> None:
        await self.send(error.body)
        await self.end()


async def _read_body(request: Request) -> bytearray:
    """Starlette's own limit would answer in plain text."""
    body, declared = bytearray(), int(request.headers.get("content-length", 0))
    if declared <= MOST_BODY_BYTES:
        async for piece in request.stream():
            body += piece
            if len(body) > MOST_BODY_BYTES:
                break
    if max(declared, len(body)) > MOST_BODY_BYTES:
        raise ApiError(413, f"the body is longer than the limit of {MOST_BODY_BYTES:,} bytes")
    return body


async def _departure(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


async def _first(*coroutines: Coroutine[Any, Any, Any]) -> Any:
    """The result of the one that ends first. The others are cancelled."""
    tasks = list(map(asyncio.create_task, coroutines))
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        return next(each for each in tasks if each.done()).result()
    finally:
        for each in tasks:
            each.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


def _no_route(request: Request, error: Any) -> Response:
    return ApiError(error.status_code, f"{error.detail}: {request.method} {request.url.path:.100}").response()


def _after_a_fault() -> ApiError:
    return ApiError(500, "the GPU has failed, and the server is stopping")
