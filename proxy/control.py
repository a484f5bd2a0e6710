"""The routes by which a client of `serve` opens, reads and finishes its own episodes."""

import asyncio
import ipaddress
import itertools
import logging
from collections.abc import Awaitable, Callable

import msgspec
from aiohttp import web

from whiffletree.proxy.chat import Refusal
from whiffletree.proxy.errors import InfrastructureError
from whiffletree.proxy.recorder import Recorder
from whiffletree.proxy.server import Proxy, bears, json_response

_QUIET_SECONDS = 2.0
"""A server that is stopping waits for as long as finishes come closer together than this."""

log = logging.getLogger(__name__)


class FinishRequest(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    reward: float
    task: str = ""
    harness: str = ""


class OpenEpisodes:
    """The episodes that are not stored yet. Each leaves when finished, expired or closed."""

    def __init__(self, finish_seconds: float = 3600.0) -> None:
        self.recorders: dict[str, Recorder] = {}
        self.is_closing = False
        self._finish_seconds = finish_seconds
        self._timers: dict[str, asyncio.Task[None]] = {}
        self._puts: dict[str, Callable[[FinishRequest | None], Awaitable[None]]] = {}
        self._finishes: dict[str, FinishRequest] = {}
        """Finishes that could not be stored. They are tried again when their episodes end."""
        self._storing: set[asyncio.Task[OSError | None]] = set()

    def add(
        self,
        identifier: str,
        recorder: Recorder,
        put: Callable[[FinishRequest | None], Awaitable[None]],
    ) -> None:
        async def expire() -> None:
            await recorder.clock.run_out()
            await asyncio.sleep(self._finish_seconds)
            log.warning("Episode %s was not finished within --finish_seconds", identifier)
            self.end(identifier, None)

        self.recorders[identifier], self._puts[identifier] = recorder, put
        self._timers[identifier] = asyncio.create_task(expire())

    def end(self, identifier: str, finish: FinishRequest | None) -> asyncio.Task[OSError | None]:
        recorder, put = self.recorders.pop(identifier), self._puts.pop(identifier)
        earlier = self._finishes.pop(identifier, None)
        self._timers.pop(identifier).cancel()

        async def store() -> OSError | None:
            try:
                await put(finish or earlier)
            except OSError as error:
                if finish:  # Reopen the episode, so that the client can try again.
                    self.add(identifier, recorder, put)
                    self._finishes[identifier] = finish
                else:
                    log.warning("Episode %s is lost: %s", identifier, error)
                return error
            return None

        self._storing.add(task := asyncio.create_task(store()))
        task.add_done_callback(self._storing.discard)
        return task

    async def close(self) -> None:
        """Stores every open episode, after waiting for the finishes that are on their way."""
        self.is_closing, quiet_at = True, 0
        while self._storing or len(self.recorders) not in (0, quiet_at):
            if self._storing:
                await asyncio.wait(self._storing)
                quiet_at = 0
            else:
                quiet_at = len(self.recorders)
                await asyncio.sleep(_QUIET_SECONDS)
        ends = [self.end(identifier, None) for identifier in [*self.recorders]]
        if errors := [*filter(None, await asyncio.gather(*ends))]:
            raise InfrastructureError(f"cannot store {len(errors)} episodes: {errors[0]}")


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def control_routes(
    proxy: Proxy,
    new_recorder: Callable[[int], Recorder],
    store: Callable[[str, Recorder, FinishRequest | None], Awaitable[None]],
    token: str | None,
    episodes: OpenEpisodes | None = None,
) -> list[web.RouteDef]:
    """`store` gets None for an episode that has calls and that its client left open."""
    held, numbers = episodes or OpenEpisodes(), itertools.count()

    def admit(request: web.Request) -> None:
        if token and not bears(request, token):
            raise Refusal("the control routes need the server's token", "invalid_api_key", 401)
        try:
            host = request.url.host or ""
        except ValueError as error:
            raise Refusal(f"the Host header is malformed: {error}") from error
        # Without a token, a web page that the user has open must not drive the server.
        if not token and ("Origin" in request.headers or not is_loopback(host)):
            raise Refusal("without a token, only local programs are served", "forbidden", 403)

    def find(request: web.Request) -> tuple[str, Recorder]:
        admit(request)
        identifier = request.match_info["id"]
        if identifier not in held.recorders:
            raise Refusal("unknown, finished or expired episode", "not_found", 404)
        return identifier, held.recorders[identifier]

    async def start(request: web.Request) -> web.Response:
        admit(request)
        if held.is_closing:
            raise Refusal("the server is stopping", "unavailable", 503)
        recorder = new_recorder(next(numbers))
        endpoint = proxy.open(recorder, str(request.url.origin()))

        async def put(ending: FinishRequest | None) -> None:
            proxy.revoke(endpoint.id)
            if ending or recorder.calls:
                await store(endpoint.id, recorder, ending)

        held.add(endpoint.id, recorder, put)
        return json_response(endpoint)

    async def read(request: web.Request) -> web.Response:
        identifier, recorder = find(request)
        return json_response({"id": identifier, "calls": recorder.calls})

    async def finish(request: web.Request) -> web.Response:
        data = await request.read()
        identifier, recorder = find(request)
        try:
            ending = msgspec.json.decode(data, type=FinishRequest)
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            raise Refusal(f'expected {{"reward": NUMBER}}: {error}') from error
        proxy.revoke(identifier)
        # Shielded: a client that times out must not cost the episode.
        if cause := await asyncio.shield(held.end(identifier, ending)):
            raise Refusal(f"cannot store the episode: {cause}", "storage_failed", 500)
        return json_response({"id": identifier, "calls": len(recorder.calls)})

    return [
        web.post("/episodes", start),
        web.get("/episodes/{id}", read),
        web.post("/episodes/{id}/finish", finish),
    ]
