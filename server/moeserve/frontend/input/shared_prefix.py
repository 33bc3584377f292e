"""How much of a chat's prompt other chats will share: its system prompt and tools."""

import os
from functools import lru_cache
from itertools import takewhile

from msgspec.structs import replace

from moeserve.frontend.chat.conversation import Chat, Message
from moeserve.frontend.errors import InvalidRequest
from moeserve.frontend.served_model import ServedModel
from moeserve.frontend.tokenizer import Tokenizer

# Counting a longer one could not be interrupted. It still hits from its second use.
LONGEST_CHARS = 2**19


def shared_prefix(chat: Chat, prompt: str, salt: str | None, model: ServedModel) -> int:
    """In tokens. Only the template knows where it ends, so the chat is rendered with another first turn."""
    opening = list(takewhile(lambda message: message.role in ("system", "developer"), chat.messages))
    if not (opening or chat.tools):
        return 0
    other = replace(chat, messages=[*opening, Message("user", "\ue000")], continue_final_message=False)
    try:
        text = os.path.commonprefix([prompt, model.chat_format.render(other)])  # noqa: RUF071
    except InvalidRequest:
        return 0
    return _count(model.tokenizer, text, salt) if len(text) <= LONGEST_CHARS else 0


@lru_cache(maxsize=32)
def _count(tokenizer: Tokenizer, text: str, salt: str | None) -> int:
    """The salt is only a key, so that nobody can time whether another user has sent this text."""
    return max(len(tokenizer.encode(text, False)) - 1, 0)  # the last may merge with what follows
