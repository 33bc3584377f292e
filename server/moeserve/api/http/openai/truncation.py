"""`truncation: "auto"`: a conversation that overflows loses its oldest turns, but never its instructions."""

import msgspec
from msgspec.structs import replace

from moeserve.api.http.call import Call
from moeserve.frontend.chat.conversation import Chat
from moeserve.frontend.errors import ContextOverflow
from moeserve.frontend.generation import Generation
from moeserve.frontend.request import GenerationRequest

_SPARE = 0.1  # of the room, so that one more try is usually enough, and the reply has some


async def generate_what_fits(call: Call, request: GenerationRequest) -> Generation:
    while True:
        try:
            return await call.generate(request)
        except ContextOverflow as error:
            assert request.chat is not None
            room = (1 - _SPARE) * (error.max_model_len - (request.sampling.max_tokens or 1))
            excess = 1 - room / error.prompt_tokens if error.prompt_tokens else 0.5
            shorter = _without_oldest(request.chat, excess * request.chat.size())
            if len(shorter.messages) == len(request.chat.messages):
                raise
            request = replace(request, chat=shorter)


def _without_oldest(chat: Chat, excess_bytes: float) -> Chat:
    """The user's last message and the last reply to it stay. A reply's tool results go with it."""
    last = {message.role: index for index, message in enumerate(chat.messages)}
    kept, dropping = [], False
    for index, message in enumerate(chat.messages):
        if message.role != "tool":
            is_open = index == last.get("user") or (
                index == last.get("assistant") and index > last.get("user", -1)
            )
            dropping = excess_bytes > 0 and message.role in ("user", "assistant") and not is_open
        if dropping:
            excess_bytes -= len(msgspec.json.encode(message))
        else:
            kept.append(message)
    return replace(chat, messages=kept)
