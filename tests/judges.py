"""A judge on loopback that says what a test tells it to."""

import asyncio
import contextlib
import inspect
import json
import types

from aiohttp import web
from aiohttp.test_utils import TestServer

from whiffletree.rollout.sandboxes import open_sandbox
from whiffletree.rollout.tasks import load_tasks
from whiffletree.rollout.verifiers.grading import grade
from whiffletree.rollout.verifiers.judge import JudgeConfig


def marks(*scores):
    listed = [{"criterion": n, "reason": "seen", "score": s} for n, s in enumerate(scores, 1)]
    return json.dumps({"marks": listed})


@contextlib.asynccontextmanager
async def judge(reply, **settings):
    """`reply` turns the material into the judge's text, or into a whole response."""
    asked = []

    async def complete(request):
        body = await request.json()
        rubric, work = (message["content"] for message in body["messages"])
        work = json.loads(work)
        asked.append(types.SimpleNamespace(rubric=rubric, work=work, headers=request.headers))
        said = reply(work)
        said = await said if inspect.isawaitable(said) else said
        if isinstance(said, web.Response):
            return said
        return web.json_response({"choices": [{"message": {"content": said}}]})

    app = web.Application()
    app.router.add_post("/v1/chat/completions", complete)
    async with TestServer(app) as server:
        yield JudgeConfig(judge_url=str(server.make_url("/v1")), judge_model="j", **settings), asked


def judged(spec, reply, files=(), message="", transcript=(), kind="embedded", **settings):
    """The verdict on the first task once `files` are written, and what the judge was asked."""

    async def episode():
        async with judge(reply, **settings) as (judging, asked):
            task = load_tasks(str(spec), judging).train[0]
            async with open_sandbox(kind, task.files, task.workspace) as sandbox:
                for path, data in dict(files).items():
                    await sandbox.write(path, data)
                return await grade(task, sandbox, message, transcript), asked

    return asyncio.run(episode())
