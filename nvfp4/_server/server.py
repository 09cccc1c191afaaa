"""Runs the app on uvicorn, and handles its connections, its signals and its shutdown."""

import asyncio
import errno
import logging
import os
import resource
import signal
import socket
from types import FrameType
from typing import Any

import uvicorn

from ..llm import Model
from .app import App
from .errors import ApiError, Json
from .served import Served

SECONDS_TO_FINISH = 30  # Open requests get this long after a signal.
_SECONDS_TO_TAKE_ERRORS = 3  # Their clients then get this long to receive the errors.
_ACCEPTED_AT_ONCE, _BACKLOG = 8, 4096
# The spare file descriptors are left for the model, for /health, and for clients that are being turned away.
_SPARE_FILES, _WANTED_FILES = 192, 16384

_log = logging.getLogger("nvfp4.server")


class Server:
    """Serves a model on `listener` while `run` runs, until a signal, `stop` or a failure of the model."""

    def __init__(
        self,
        model: Model,
        name: str,
        listener: socket.socket,
        key: str | None = None,
        template_options: Json | None = None,
    ) -> None:
        self._listener, self._most_connections = listener, max(_allow_more_files() - _SPARE_FILES, 1)
        self.app = App(Served(model, name, template_options or {}), key, self.stop, self._has_spare_files)
        config = uvicorn.Config(
            self.app.asgi,
            interface="asgi3",
            loop="asyncio",  # These are explicit so that nothing depends on what else is installed.
            http="h11",
            ws="none",
            lifespan="off",
            log_level="warning",
            access_log=False,
            backlog=_ACCEPTED_AT_ONCE,
            # This must be longer than a load balancer's, or that would send into a connection that is closing.
            timeout_keep_alive=75,
        )
        self._uvicorn = _Uvicorn(config, self.app)

    @property
    def open_answers(self) -> int:
        return self.app.open_answers

    def run(self) -> None:
        self._uvicorn.run([self._listener])
        if isinstance(fault := self.app.fault, Exception):
            raise fault
        if fault:
            raise RuntimeError(f"the model has failed with {fault!r}") from fault

    def stop(self) -> None:
        """Starts a graceful shutdown, in which open requests may finish first."""
        self._uvicorn.should_exit = True

    def _has_spare_files(self) -> bool:
        return len(self._uvicorn.server_state.connections) <= self._most_connections


class _Uvicorn(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, app: App) -> None:
        super().__init__(config)
        self._app, self._has_had_a_signal, self._has_run_out_of_files = app, False, False
        self.seconds_to_finish: float = SECONDS_TO_FINISH

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        asyncio.get_running_loop().set_exception_handler(self._report)
        await super().startup(sockets)
        # asyncio accepts as many connections at once as its backlog, so a burst would take every file descriptor before
        # any was turned away. So asyncio is given a small backlog, and the socket's real one is set here.
        for each in sockets or []:
            each.listen(_BACKLOG)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        seconds = 0 if self._app.fault else self.seconds_to_finish
        if seconds:
            count = len(self.server_state.tasks)
            _log.warning(
                "stopping: %d open requests have %g s to finish. A second signal stops at once", count, seconds
            )
        loop = asyncio.get_running_loop()
        loop.call_later(seconds, self._app.end_requests, ApiError(503, "the server is stopping"))
        loop.call_later(seconds + _SECONDS_TO_TAKE_ERRORS, self._drop_connections)
        await super().shutdown(sockets)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        if self._has_had_a_signal:
            os._exit(128 + sig)  # Nothing needs saving, and Python's own exit would wait for threads.
        self._has_had_a_signal = self.should_exit = True
        if sig == signal.SIGINT:
            super().handle_exit(sig, frame)  # uvicorn raises it again at the end, for the usual exit status.

    def _drop_connections(self) -> None:
        for connection in list(self.server_state.connections):
            connection.transport.abort()

    def _report(self, loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
        """Warns once of running out of file descriptors, where asyncio would log a traceback for every connection."""
        if getattr(context.get("exception"), "errno", None) != errno.EMFILE:
            loop.default_exception_handler(context)
        elif not self._has_run_out_of_files:
            self._has_run_out_of_files = True
            _log.warning("idle connections have taken every file that this process may open, so new ones wait")


def _allow_more_files() -> int:
    """Raises the limit on open files and returns it. The usual 1,024 would not allow one for each open answer."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    soft = max(soft, min(hard, _WANTED_FILES))
    resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
    return soft
