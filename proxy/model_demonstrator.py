"""A stronger model, behind an OpenAI-compatible API, whose replies SFT imitates."""

import os
from typing import Annotated

import msgspec
from msgspec import Meta
from msgspec.structs import replace

from whiffletree.proxy.api_client import ApiClient, EndpointConfig, Names, TooLong
from whiffletree.proxy.chat import ChatRequest, Message
from whiffletree.proxy.demonstrator import Demonstrator
from whiffletree.proxy.errors import InfrastructureError, InputError

KEY_VARIABLE = "WHIFFLETREE_DEMONSTRATOR_KEY"


class DemonstratorConfig(msgspec.Struct, frozen=True, kw_only=True):
    demonstrator_url: Annotated[
        str,
        Meta(
            description="The address of an OpenAI-compatible API, as http://HOST:PORT/v1, whose "
            "model demonstrates for SFT where no reference solution can be played. Its key is "
            f"read from {KEY_VARIABLE}."
        ),
    ] = ""
    demonstrator_model: Annotated[
        str, Meta(description="The name of the model that demonstrates at --demonstrator_url.")
    ] = ""
    demonstrator_fields: Annotated[
        str,
        Meta(
            description="A JSON object to merge into each request to --demonstrator_url; a null "
            "removes that field."
        ),
    ] = ""
    demonstrator_concurrency: Annotated[
        int, Meta(ge=1, description="The number of requests sent to --demonstrator_url at once.")
    ] = 16


def demonstrator_client(settings: DemonstratorConfig) -> ApiClient | None:
    """Checks the settings, and sends nothing yet."""
    if bool(settings.demonstrator_url) != bool(settings.demonstrator_model):
        raise InputError("--demonstrator_url and --demonstrator_model go together; give both")
    if not settings.demonstrator_url:
        return None
    endpoint = EndpointConfig(
        endpoint=settings.demonstrator_url,
        endpoint_key_variable=KEY_VARIABLE if os.environ.get(KEY_VARIABLE, "").strip() else "",
        endpoint_fields=settings.demonstrator_fields,
        endpoint_concurrency=settings.demonstrator_concurrency,
    )
    names = Names("demonstrator", "--demonstrator_url", KEY_VARIABLE)
    return ApiClient(endpoint, settings.demonstrator_model, names)


class ModelDemonstrator(Demonstrator):
    def __init__(self, client: ApiClient, keeps_reasoning: bool) -> None:
        self._client, self._keeps_reasoning = client, keeps_reasoning

    async def reply(self, request: ChatRequest, seed: int) -> Message:
        try:
            # Our limit is in our tokens, and applies to the rendered reply.
            answer = await self._client.complete(request, None, None, seed)
        except TooLong:
            raise InfrastructureError("the request overruns the demonstrator's context") from None
        if answer.truncated:
            raise InfrastructureError("the demonstrator's reply was cut; see --demonstrator_fields")
        if answer.filtered:
            raise InfrastructureError("the demonstrator's reply was cut by its content filter")
        if self._keeps_reasoning and request.thinking is not False:
            return answer.message
        return replace(answer.message, reasoning="")
