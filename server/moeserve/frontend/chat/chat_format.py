"""How one checkpoint chats: the prompt that it expects, and how its replies are constrained and read."""

from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import replace

from moeserve.config.api import ChatSettings, Limits
from moeserve.errors import StartupError
from moeserve.frontend.chat.conversation import Chat, Constraint
from moeserve.frontend.chat.grammar.builder import GrammarBuilder
from moeserve.frontend.chat.grammar.tools import json_parameters
from moeserve.frontend.chat.parsers.dialects import DIALECTS, THINK_END, THINK_START
from moeserve.frontend.chat.parsers.output import OutputParser, ReplyShape, Thought
from moeserve.frontend.chat.prompts.renderer import PromptRenderer
from moeserve.frontend.errors import InvalidRequest
from moeserve.frontend.tokenizer import Tokenizer
from moeserve.ipc.protocol import Thinking

# The names that --reasoning-parser takes. All but the last mean <think> and </think>.
_REASONING_PARSERS = ("qwen3", "deepseek_r1", "deepseek_v3", "deepseek_v4", "deepseek_v41", "kimi_k2", "none")
_PROMPT_TAIL = 8  # tokens that are sure to hold a marker and the white space after it


class ReplyFormat(Struct, frozen=True):
    shape: ReplyShape
    grammar: str | None = None
    thinking: Thinking | None = None
    marker_ids: frozenset[int] = frozenset()  # special tokens that the parser has to see

    def new_parser(self) -> OutputParser:
        return OutputParser(self.shape)


class ChatFormat:
    """Thread-safe. Templates and grammars take time, so call it off the event loop."""

    def __init__(self, tokenizer: Tokenizer, model_type: str, settings: ChatSettings, limits: Limits) -> None:
        _check_parser_names(settings)
        self._tokenizer = tokenizer
        self.prompts = prompts = PromptRenderer(tokenizer, model_type, settings, limits)
        self.render = prompts.render
        self.template = prompts.template
        self._dialect = prompts.dialect
        self._thinks = prompts.thinks
        if settings.reasoning_parser is not None:
            self._thinks = settings.reasoning_parser != "none"
        self._thought_marker_ids = self._special_ids_in(THINK_START + THINK_END if self._thinks else "")
        self._call_marker_ids = self._special_ids_in(self._dialect.markup)
        self._grammars = GrammarBuilder(tokenizer, self._dialect, limits)

    def reply_format(
        self,
        chat: Chat | None,
        prompt_ids: Sequence[int],
        constraint: Constraint | None,
        thinking_budget: int | None,
    ) -> ReplyFormat:
        """Without a chat, the reply is not parsed, but a grammar still waits for an open thought to end."""
        calling = chat if chat is not None and chat.tools and chat.tool_choice != "none" else None
        if calling is not None:  # a grammar fixes the order of the arguments, so it must be the prompt's
            tools = [replace(t, parameters=self._dialect.ordered(t.parameters)) for t in calling.tools]
            calling = replace(calling, tools=tools)
        grammar = self._grammars.build(constraint, calling)
        guided = grammar is not None or thinking_budget is not None
        thought = self._thought(chat, prompt_ids) if chat is not None or guided else "none"
        thinking = self._thinking(thought, thinking_budget) if guided else None
        if chat is None:
            waits = thought == "open" or grammar is None
            return ReplyFormat(ReplyShape(), grammar, thinking if waits else None)
        if calling is None:
            return ReplyFormat(ReplyShape(thought=thought), grammar, thinking, self._thought_marker_ids)
        shape = ReplyShape(
            thought=thought,
            dialect=self._dialect,
            schemas={tool.name: tool.parameters or {} for tool in chat.tools},
            parallel_calls=chat.parallel_tool_calls,
            enforced=grammar is not None and constraint is None,
            json_parameters=json_parameters(self._dialect, chat) if grammar else frozenset(),
        )
        return ReplyFormat(shape, grammar, thinking, self._thought_marker_ids | self._call_marker_ids)

    def _thought(self, chat: Chat | None, prompt_ids: Sequence[int]) -> Thought:
        """Only the prompt's end counts: a user may quote the markers anywhere."""
        if not self._thinks:
            return "none"
        if chat is not None and chat.continue_final_message:
            if begun := chat.messages[-1].content:
                return "open" if begun.rfind(THINK_START) > begun.rfind(THINK_END) else "none"
            if chat.messages[-1].reasoning:
                return "open"
        tail = self._tokenizer.decode(list(prompt_ids[-_PROMPT_TAIL:])).rstrip()
        return "open" if tail.endswith(THINK_START) else "none" if tail.endswith(THINK_END) else "possible"

    def _thinking(self, thought: Thought, budget: int | None) -> Thinking | None:
        start, end = self._tokenizer.token_id(THINK_START), self._tokenizer.token_id(THINK_END)
        if thought != "none" and start is not None and end is not None:
            return Thinking(start, end, already_open=thought == "open", budget=budget)
        if thought == "open" or (thought == "possible" and budget is not None):
            field = "response_format" if budget is None else "thinking_token_budget"
            raise InvalidRequest(f"needs thinking turned off, as this model has no {THINK_END} token", field)
        return None

    def _special_ids_in(self, markup: str) -> frozenset[int]:
        return self._tokenizer.special_ids.intersection(self._tokenizer.encode(markup, False))


def _check_parser_names(settings: ChatSettings) -> None:
    for flag, name, names in (
        ("--tool-call-parser", settings.tool_call_parser, tuple(DIALECTS)),
        ("--reasoning-parser", settings.reasoning_parser, _REASONING_PARSERS),
    ):
        if name is not None and name not in names:
            raise StartupError(f"{flag} {name} is unknown; leave it out, or use one of {', '.join(names)}.")
