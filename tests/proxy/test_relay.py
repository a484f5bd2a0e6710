import asyncio
import contextlib

import pytest
from aiohttp import web
from clis import SHELL_TOOLS, TASK
from endpoints import completion, endpoint, in_order
from proxy_support import CLIENTS, HELLO, in_loop, served

from whiffletree.harness_space.clis.installing import install
from whiffletree.harness_space.selection import select_harnesses
from whiffletree.proxy import api_client
from whiffletree.proxy.api_client import ApiClient, EndpointConfig
from whiffletree.proxy.errors import InputError
from whiffletree.proxy.recorder import SamplingConfig
from whiffletree.proxy.relay import EstimatingRenderer, Relay
from whiffletree.rollout.eval.invalid_calls import CallCounts, count_calls
from whiffletree.rollout.execution.runner import Job, RolloutConfig, Runner

SHOUT = "tr a-z A-Z < word.txt > loud.txt"
SOLVES, DONE = completion(None, ("execute_bash", {"command": SHOUT})), completion("Done.")


@pytest.fixture(autouse=True)
def _no_pauses(monkeypatch):
    monkeypatch.setattr(api_client, "_PAUSES", (0.0, 0.0))


def refusing(status, text="no", **headers):
    return lambda: web.Response(status=status, text=text, headers=headers)


@contextlib.asynccontextmanager
async def relaying(*replies, harness="00000", sandbox="embedded", settings=(), **budgets):
    [through] = select_harnesses(harness)
    runner = Runner(
        EstimatingRenderer(), RolloutConfig(sandbox=sandbox, sampling=SamplingConfig(**budgets))
    )
    async with endpoint(in_order(*replies)) as server:
        client = ApiClient(EndpointConfig(endpoint=server.url, **dict(settings)), "theirs")
        async with client.connected(), runner.opened() as run:
            yield server, lambda: run(Job(TASK, through, 0), client)


def relayed(*replies, **options):
    async def play():
        async with relaying(*replies, **options) as (server, run):
            return await run(), server.asked

    return asyncio.run(play())


def test_an_episode_keeps_its_transcript_and_the_endpoints_counts_but_no_ids():
    settings = {"endpoint_fields": '{"seed": null, "top_k": 3}', "endpoint_limit": "max_tokens"}
    episode, asked = relayed(SOLVES, DONE, settings=settings, temperature=0.5, max_reply_tokens=77)
    assert (episode.reward, episode.trainable, episode.sampled_tokens) == (1, False, 20)
    assert [(call.prompt_ids, call.follows, call.fork) for call in episode.calls] == [
        ([0] * 100, None, None),
        ([0] * 100, 0, None),
    ]
    assert [each.content for each in episode.calls[1].messages] == ["(no output)", "Done."]
    sent = asked[1].body
    *_, echo, result = sent.pop("messages")
    assert (len(sent.pop("tools")), echo["tool_calls"][0]["id"]) == (3, result["tool_call_id"])
    assert sent == {"model": "theirs", "max_tokens": 77, "temperature": 0.5, "top_k": 3}
    assert "Authorization" not in asked[0].headers


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("client", CLIENTS)
@in_loop
async def test_every_dialect_is_relayed(client, streamed):
    replies = in_order(completion("Look.", ("run", {"a": "é"})), DONE)
    async with endpoint(replies) as server, served(None, None) as episode:
        theirs = ApiClient(EndpointConfig(endpoint=server.url), "m")
        episode.proxy._episodes[episode.endpoint.id].recorder = relay = Relay(
            theirs, SamplingConfig(), 0
        )
        async with theirs.connected():
            history, usage = await client.ask(episode, HELLO, streamed)
            await client.ask(episode, history, streamed)
    assert (usage, relay.calls[1].follows) == ((100, 10), 0)
    _, echo, result = server.asked[1].body["messages"]
    assert (echo["tool_calls"][0]["function"]["arguments"], result["content"]) == (
        '{"a": "é"}',
        "ok",
    )


@pytest.mark.parametrize(
    ("then", "budgets", "ending", "calls"),
    [
        (SOLVES, {"max_turns": 3}, "max_turns", 3),
        (SOLVES, {"max_episode_tokens": 15}, "max_episode_tokens", 2),
        (completion("Do", finish="length"), {}, "max_reply_tokens", 2),
        (completion("Done.", prompt=900), {"max_context": 900}, "max_context", 1),
        (refusing(400, '{"code": "context_length_exceeded"}'), {}, "max_context", 1),
    ],
)
def test_a_spent_budget_ends_the_episode_which_is_scored(then, budgets, ending, calls):
    episode, _ = relayed(SOLVES, then, **budgets)
    assert (episode.reward, episode.ending, len(episode.calls)) == (1, ending, calls)


@pytest.mark.parametrize(
    ("then", "cause", "requests"),
    [
        (refusing(401, "bad key s3cret"), "HTTP 401: bad key [key]; see --endpoint_key", 2),
        (refusing(503), "HTTP 503", 4),
        (refusing(307, Location="/v1/chat/completions"), "HTTP 307", 2),
        (refusing(200, "<html>"), "not a chat completion", 2),
        (completion("Do", finish="abort"), "ended in abort", 2),
        (completion("Done.", sampled=10**12), "not a chat completion", 2),
    ],
)
def test_a_refusing_endpoint_is_a_failure_and_not_a_zero(monkeypatch, then, cause, requests):
    monkeypatch.setenv("MY_KEY", "s3cret\r\n")
    episode, asked = relayed(SOLVES, then, settings={"endpoint_key_variable": "MY_KEY"})
    assert (episode.reward, len(asked)) == (None, requests)
    assert cause in episode.failure
    assert asked[0].headers["Authorization"] == "Bearer s3cret"


def test_a_request_rejected_after_the_model_has_spoken_is_still_graded():
    assert relayed(SOLVES, refusing(400, "empty content"))[0].reward == 1
    assert relayed(SOLVES, refusing(413))[0].ending == "max_context"
    assert "HTTP 400" in relayed(refusing(400, "no such field"))[0].failure


@in_loop
async def test_a_busy_endpoint_is_asked_again_and_a_dead_one_is_a_failure(caplog):
    async with relaying(refusing(429), SOLVES, refusing(500), DONE) as (server, run):
        assert (await run()).reward == 1
        assert caplog.text.count("; trying again") == 1
        await server.stop()
        assert "Cannot connect" in (await run()).failure


def test_arguments_that_do_not_parse_are_a_malformed_call_and_missing_counts_are_estimated():
    broken = completion(None, ("execute_bash", '{"command": "ls'), prompt=None)
    episode, asked = relayed(broken, SOLVES, DONE)
    assert (episode.reward, count_calls([episode])) == (1, CallCounts(valid=1, malformed=1))
    assert asked[1].body["messages"][-1]["content"] == "That tool call is not valid."
    assert 5 < len(episode.calls[0].sampled_ids) < 30


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"endpoint": "localhost:8000"}, "expected an address"),
        ({"endpoint": "http://me:s3cret@localhost/v1"}, "no password"),
        ({"endpoint_key_variable": "s3cret"}, "no variable of that name"),
        ({"endpoint_fields": "[]"}, "expected a JSON object"),
    ],
)
def test_bad_settings_are_refused_without_repeating_a_secret(settings, message):
    with pytest.raises(InputError, match=message) as refusal:
        ApiClient(EndpointConfig(**{"endpoint": "http://localhost/v1"} | settings), "m")
    assert "s3cret" not in str(refusal.value)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["claude-code", "codex"])
def test_an_outside_cli_works_through_an_endpoint(name):
    install(select_harnesses(name)[0].preset)
    tool, argument = SHELL_TOOLS[name]
    solves = completion(None, (tool, {argument: SHOUT}))
    episode, _ = relayed(solves, DONE, harness=name, sandbox="bubblewrap", max_context=65536)
    assert (episode.reward, episode.ending, episode.detail) == (1, "finished", "Done.")
    assert count_calls([episode]) == CallCounts(valid=1)


def test_an_endpoint_that_times_out_is_scored_and_not_left_out(monkeypatch):
    async def stall(*arguments):
        await asyncio.Event().wait()

    assert relayed(refusing(504))[0].reward == 0
    monkeypatch.setattr(web.Request, "json", stall)
    episode, _ = relayed(SOLVES, settings={"endpoint_seconds": 0.5})
    assert (episode.reward, episode.failure, episode.ending) == (0, None, "max_reply_tokens")
