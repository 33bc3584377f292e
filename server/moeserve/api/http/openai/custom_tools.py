"""OpenAI's custom tools take free text. To the model, each is a function of one string."""

import json
from typing import Any, Literal

from msgspec import Struct

from moeserve.frontend.chat.conversation import Tool
from moeserve.frontend.errors import InvalidRequest


class InputGrammar(Struct, omit_defaults=True):
    syntax: Literal["lark", "regex"] | None = None
    definition: str | None = None


class InputFormat(InputGrammar, kw_only=True):
    """Responses gives the grammar's fields here, and chat under `grammar`."""

    type: Literal["text", "grammar"]
    grammar: InputGrammar | None = None


def custom_tool(name: str, description: str | None, form: InputFormat | None) -> Tool:
    """It is strict, so that every call has its `input`."""
    text: dict[str, Any] = {"type": "string"}
    lark = None
    if form and form.type == "grammar":
        grammar = form.grammar or form
        if not grammar.syntax or grammar.definition is None:
            raise InvalidRequest("tools has a grammar format without its syntax and definition.", "tools")
        if grammar.syntax == "regex":
            text["pattern"] = f"^(?:{grammar.definition})$"
        else:
            text["description"] = f"It must follow this Lark grammar:\n{grammar.definition}"
            # Codex checks a patch itself, and a model writes one worse if a pattern makes it use quotes.
            lark = None if name == "apply_patch" else grammar.definition
    schema = {
        "type": "object",
        "properties": {"input": text},
        "required": ["input"],
        "additionalProperties": False,
    }
    return Tool(name, description, schema, strict=True, freeform=True, input_grammar=lark)


def custom_arguments(text: str) -> str:
    return json.dumps({"input": text}, ensure_ascii=False)


def custom_input(arguments: str) -> str:
    return json.loads(arguments)["input"]
