"""System messages in mid-conversation, for the models that take only one at the start."""

import itertools

from msgspec.structs import replace

from moeserve.frontend.chat.conversation import Message, Role

INSTRUCTING = ("system", "developer", "reminder", "latest_reminder")


def as_reminder(text: str) -> str:
    return f"<system-reminder>\n{text}\n</system-reminder>"


def with_one_system(messages: list[Message], spared: Role | None = None) -> list[Message]:
    """Join the leading instructions. Later ones stay in place as the user's, so the cached prefix holds.

    One that follows a tool's result joins that result: a model would take a user's turn for a new question,
    and drop the reasoning of its tool loop. Later messages of the `spared` role are left as they are.
    """
    leading = [message.content for message in itertools.takewhile(lambda m: m.role in INSTRUCTING, messages)]
    kept = [Message("system", "\n\n".join(leading))] if leading else []
    for movable, run in itertools.groupby(
        messages[len(leading) :], lambda message: message.role in INSTRUCTING and message.role != spared
    ):
        if not movable:
            kept += run
        elif kept[-1].role == "tool":
            texts = [kept[-1].content, *(as_reminder(message.content) for message in run)]
            kept[-1] = replace(kept[-1], content="\n\n".join(texts))
        else:
            kept += (replace(message, role="user") for message in run)
    return kept
