"""The time that a proxy adds to a call: `whiffletree serve`, beside OpenEnv's capture proxy.

The client, with a backend that answers from bytes made beforehand, is this process, and each
proxy is another. A call's added time is its time through the proxy, less the time of sending
straight to the backend what the proxy sent there.
"""

import contextlib
import http.client
import http.server
import json
import os
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import msgspec

from whiffletree.engine.model.hub import locate
from whiffletree.proxy.dialects.openai_chat import message_from_json, message_to_json
from whiffletree.proxy.errors import InfrastructureError
from whiffletree.proxy.rendering.renderer import Renderer
from whiffletree.tools.benchmarks.conversations import MODEL, SHAPES, Shape, Turn, scripts
from whiffletree.tools.benchmarks.environments import python_with
from whiffletree.tools.benchmarks.result import Result

PEER = "openenv==0.10.0", "uvloop", "httptools"  # uvicorn is faster with these two
_HISTORY, _EPISODES, _TIMED_CALLS = 32768, 4, 8
_CONTEXT = 2 * _HISTORY
_START_SECONDS = 300

type _Captured = list[tuple[list[int], list[int], list[float]]]
"""Each call's prompt ids, sampled ids and log-probs."""


class _Canned(http.server.BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm, wbufsize = "HTTP/1.1", True, 2**22
    server: "_Backend"

    def do_POST(self) -> None:
        self.server.asked = self.path, self.rfile.read(int(self.headers["Content-Length"]))
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(self.server.answer)))
        self.end_headers()
        self.wfile.write(self.server.answer)

    def log_message(self, format: str, *values: Any) -> None:
        pass


class _Backend(http.server.ThreadingHTTPServer):
    asked = "", b""
    answer = b'{"meta_info": {"output_token_logprobs": [[0.0, 1]]}}'  # for our start-up probe

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.server_port}"


class _Client:
    def __init__(self, url: str) -> None:
        self.connection = http.client.HTTPConnection(urlsplit(url).netloc, timeout=60)

    def send(self, method: str, path: str, body: bytes = b"", key: str = "") -> tuple[Any, float]:
        """The answer, and the seconds until its last byte."""
        headers = {"Content-Type": "application/json", "Authorization": f"Bearer {key}"}
        began = time.perf_counter()
        self.connection.request(method, path, body, headers)
        data = (response := self.connection.getresponse()).read()
        seconds = time.perf_counter() - began
        if response.status != 200:
            raise InfrastructureError(f"proxy_latency: {path} gave {data[:300]!r}")
        return msgspec.json.decode(data), seconds


class _Ours(_Client):
    def open(self) -> None:
        opened, _ = self.send("POST", "/episodes")
        self._id, self.key = opened["id"], opened["api_key"]
        self.path = f"{urlsplit(opened['base_url']).path}/v1/chat/completions"

    def backend_answer(self, turn: Turn, prompt: list[int]) -> object:
        scored = [*zip(turn.sample.logprobs, turn.sample.ids, strict=True)]
        return {"meta_info": {"output_token_logprobs": scored, "finish_reason": {"type": "stop"}}}

    def close(self) -> _Captured:
        calls = self.send("GET", f"/episodes/{self._id}")[0]["calls"]
        self.send("POST", f"/episodes/{self._id}/finish", b'{"reward": 0}')
        return [(each["prompt_ids"], each["sampled_ids"], each["logprobs"]) for each in calls]


class _OpenEnv(_Client):
    path = "/v1/chat/completions"

    def open(self) -> None:
        opened, _ = self.send("POST", "/sessions", b'{"sampling": {"temperature": 1.0}}')
        self.key = opened["session_id"]

    def backend_answer(self, turn: Turn, prompt: list[int]) -> object:
        pairs = zip(turn.sample.ids, turn.sample.logprobs, strict=True)
        scored = [{"token": f"token_id:{each}", "logprob": logprob} for each, logprob in pairs]
        choice = {"index": 0, "message": message_to_json(turn.reply), "finish_reason": "tool_calls"}
        tokens = {"token_ids": turn.sample.ids, "logprobs": {"content": scored}}
        return {"choices": [choice | tokens], "prompt_token_ids": prompt}

    def close(self) -> _Captured:
        entries = self.send("GET", f"/sessions/{self.key}/trace_entries")[0]["entries"]
        self.send("DELETE", f"/sessions/{self.key}")
        names = "prompt_token_ids", "completion_token_ids", "per_token_logps"
        return [tuple(each[name] for name in names) for each in entries]


class _Added(NamedTuple):
    """Median milliseconds."""

    last_calls: float
    first_call: float


@contextlib.contextmanager
def _started(command: Sequence[object], log: Path) -> Iterator[str]:
    """A server's address. It inherits no key and no setting for an outside proxy."""
    environment = {"HOME": str(log.parent), "PATH": os.defpath, "JAX_PLATFORMS": "cpu"}
    with log.open("w") as out:
        process = subprocess.Popen([*map(str, command)], stdout=out, stderr=out, env=environment)
    try:
        deadline = time.monotonic() + _START_SECONDS
        while not (found := re.search(r"(?:Listening|running) on (\S+)\s", log.read_text())):
            if process.poll() is not None or time.monotonic() > deadline:
                raise InfrastructureError(f"{log.stem} did not start: {log.read_text()[-500:]}")
            time.sleep(0.1)
        yield found[1]
    finally:
        process.kill()
        process.wait()


@contextlib.contextmanager
def _proxies(model: Path) -> Iterator[tuple[_Backend, _Ours, _OpenEnv]]:
    python = python_with("openenv", PEER)
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        backend = stack.enter_context(_Backend(("127.0.0.1", 0), _Canned))
        threading.Thread(target=backend.serve_forever, daemon=True).start()
        stack.callback(backend.shutdown)
        copy = shutil.copytree(model, folder / "model", ignore=shutil.ignore_patterns("model*"))
        config = json.loads((model / "config.json").read_bytes())
        (copy / "config.json").write_text(
            json.dumps(config | {"max_position_embeddings": _CONTEXT})
        )
        ours = [sys.executable, "-m", "whiffletree.tools.serve", "--port=0", f"--model={copy}"]
        ours += [f"--sglang_urls={backend.url}", f"--run_dir={folder / 'run'}"]
        ours += [f"--max_context={_CONTEXT}", "--max_turns=999"]
        theirs = [python, "-m", "openenv.core.harness.capture.server", "--port=0"]
        theirs += [f"--llm-url={backend.url}", "--model=policy", "--capture-level=tokens"]
        yield (
            backend,
            _Ours(stack.enter_context(_started(ours, folder / "whiffletree.log"))),
            _OpenEnv(stack.enter_context(_started(theirs, folder / "openenv.log"))),
        )


def _prompts(renderer: Renderer, script: Sequence[Turn]) -> list[list[int]]:
    """As a chat server would tokenise them. Each is a prefix of the last."""
    last = json.loads(script[-1].body)
    text = renderer.tokenizer.apply_chat_template(
        last["messages"], last["tools"], add_generation_prompt=True, tokenize=False
    )
    whole = renderer.tokenizer.backend_tokenizer.encode(text, add_special_tokens=False)
    ids, openings = whole.ids, re.finditer(r"<\|im_start\|>assistant\n", text)
    return [ids[: whole.char_to_token(each.end() - 1) + 1] for each in openings]


def _measure(
    renderer: Renderer, shape: Shape, backend: _Backend, *proxies: _Ours | _OpenEnv
) -> list[_Added]:
    direct = _Client(backend.url)
    added: dict[_Client, list[list[float]]] = {proxy: [] for proxy in proxies}
    for script in scripts(renderer, shape):
        prompts = _prompts(renderer, script)
        for proxy in proxies:
            proxy.connection.close()  # a server drops one that has been idle
            proxy.open()
            added[proxy].append([])
        for number, (turn, prompt) in enumerate(zip(script, prompts, strict=True)):
            for proxy in proxies[:: -1 if number % 2 else 1]:
                backend.answer = msgspec.json.encode(proxy.backend_answer(turn, prompt))
                answer, seconds = proxy.send("POST", proxy.path, turn.body, proxy.key)
                added[proxy][-1].append(1000 * (seconds - direct.send("POST", *backend.asked)[1]))
                if message_from_json(answer["choices"][0]["message"]) != turn.reply:
                    raise InfrastructureError("proxy_latency: a proxy changed a reply")
        given = [(p, t.sample.ids, t.sample.logprobs) for p, t in zip(prompts, script, strict=True)]
        for proxy in proxies:
            proxy.connection.close()
            if proxy.close() != given:
                raise InfrastructureError("proxy_latency: the proxies recorded different tokens")
    return [
        _Added(statistics.median(ms for each in own for ms in each[-_TIMED_CALLS:]), own[0][0])
        for own in added.values()
    ]


def proxy_latency(
    model: str = MODEL, history: int = _HISTORY, preamble: int = SHAPES["cli"].preamble
) -> Iterator[Result]:
    renderer = Renderer.load(folder := locate(model))
    with _proxies(folder) as servers:
        for name, rewrites in ("proxy_latency", False), ("proxy_latency/rewriting", True):
            shape = Shape(preamble, rewrites, _EPISODES)
            turns = (history - preamble) // shape.turn_tokens + _TIMED_CALLS // 2
            ours, peer = _measure(renderer, shape._replace(turns=turns, seed=rewrites), *servers)
            setting = (
                f"median of {_EPISODES * _TIMED_CALLS} calls around {history} tokens of history, "
                f"against {PEER[0]}; a first call with an unseen preamble of {preamble} tokens, "
                f"which only ours tokenises, added {ours.first_call:.0f} ms against "
                f"{peer.first_call:.0f}"
            )
            ratio = peer.last_calls / ours.last_calls
            yield Result(name, ours.last_calls, peer.last_calls, ratio, "ms added", setting)
