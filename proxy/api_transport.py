"""Posts to an OpenAI-compatible API, with retries. Endpoints and judges are both asked here."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from whiffletree.proxy.errors import InfrastructureError, InputError, describe
from whiffletree.proxy.limits import MAX_REQUEST_BYTES

if TYPE_CHECKING:
    import aiohttp

_LONGEST_PAUSE = 60.0


class RequestFailed(Exception):
    def __init__(
        self, cause: str, busy: bool = False, status: int | None = None, pause: float = 0.0
    ) -> None:
        """`busy` means that waiting may help, and `pause` is how long the server asked for."""
        super().__init__(cause)
        self.busy, self.status, self.pause = busy, status, pause


class NoReply(RequestFailed):
    """The server took the request and did not answer in time."""


class Transport:
    """The requests that one event loop sends to one API."""

    def __init__(self, url: str, key: str, seconds: float, concurrency: int) -> None:
        self._url = url.rstrip("/").removesuffix("/chat/completions") + "/chat/completions"
        self._key, self._seconds = key, seconds
        self._slots = asyncio.Semaphore(concurrency)
        self._outages: list[str] = []

    @contextlib.asynccontextmanager
    async def slot(self) -> AsyncIterator[None]:
        """Hold it through the retries, which eases the load on a struggling server."""
        known = len(self._outages)
        async with self._slots:
            if len(self._outages) > known:
                raise InfrastructureError(self._outages[-1])
            yield

    def fail_waiting(self, cause: str) -> None:
        """Fails the requests that wait for a slot, so that each need not find the server down."""
        self._outages.append(cause)

    async def post(self, http: "aiohttp.ClientSession", body: Mapping[str, Any]) -> bytes:
        """Sends one request. Raises `RequestFailed` unless the reply has status 200."""
        import aiohttp

        data = bytearray()
        try:
            async with http.post(
                self._url,
                json=body,
                headers={"Authorization": f"Bearer {self._key}"} if self._key else {},
                timeout=aiohttp.ClientTimeout(total=self._seconds, sock_connect=self._seconds / 2),
                allow_redirects=False,
            ) as response:
                async for chunk in response.content.iter_any():
                    data += chunk
                    if len(data) > MAX_REQUEST_BYTES:  # A harness could never echo such a reply.
                        raise RequestFailed("its reply is too large")
        except (aiohttp.ClientError, ValueError) as error:  # This includes a slow connection.
            raise RequestFailed(self.redacted(describe(error)), busy=True) from None
        except TimeoutError:
            raise NoReply(f"no reply in {self._seconds:g} s", busy=True) from None
        if (status := response.status) == 200:
            return bytes(data)
        wait = response.headers.get("Retry-After", "")
        pause = min(float(wait), _LONGEST_PAUSE) if wait.isdecimal() else 0.0
        cause = self.redacted(f"HTTP {status}: {data.decode(errors='replace')}")
        raise RequestFailed(cause, status in (408, 429) or status >= 500, status, pause)

    def redacted(self, text: str) -> str:
        """One line without the key, since servers quote a wrong key and runs store their errors."""
        return " ".join((text.replace(self._key, "[key]") if self._key else text).split())


def open_session() -> "aiohttp.ClientSession":
    import aiohttp

    return aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0))


async def with_retries[T](attempt: Callable[[], Awaitable[T]], pauses: Sequence[float]) -> T:
    """Tries again once for each of `pauses`, but sleeps only if the server is busy."""
    for pause in pauses:
        try:
            return await attempt()
        except RequestFailed as failed:
            await asyncio.sleep(max(pause, failed.pause) if failed.busy else 0)
    return await attempt()


def check_address(address: str, flag: str, key_advice: str) -> None:
    try:
        url = urlsplit(address)
        usable = url.scheme in ("http", "https") and url.hostname and url.port != 0
    except ValueError:
        usable = False
    if not usable:
        raise InputError(f"{flag}: expected an address such as http://localhost:8000/v1")
    if "@" in url.netloc or url.query or url.fragment:  # Flags are stored with the run.
        raise InputError(f"{flag}: takes no password or query; {key_advice}")
