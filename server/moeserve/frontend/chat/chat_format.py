"""How one checkpoint chats: the prompt that it expects, and how its replies are constrained and read."""

from collections.abc import Sequence

from msgspec import Struct

from moeserve.config.api import ChatSettings, Limits
from moeserve.errors import StartupError
from moeserve.frontend.chat.conversation import Chat, Constraint
from moeserve.frontend.chat.grammar.builder import GrammarBuilder
from moeserve.frontend.chat.grammar.tools import callable_tools
from moeserve.frontend.chat.parsers.dialects import DIALECTS, THINK_END, THINK_START
from moeserve.frontend.chat.parsers.output import OutputParser, ReplyShape, Thought
from moeserve.frontend.chat.prompts.renderer import PromptRenderer
from moeserve.frontend.errors import InvalidRequest
from moeserve.frontend.tokenizer import Tokenizer
from moeserve.ipc.protocol import Thinking

# The names that --reasoning-parser takes. All but the last mean <think> and </think>.
_REASONING_PARSERS = (
    *("qwen3", "deepseek_r1", "deepseek_v3", "deepseek_v4", "deepseek_v41", "kimi_k2", "glm45", "glm47"),
    "none",
)
_PROMPT_TAIL = 8  # tokens that are sure to hold a marker and the white space after it


class ReplyFormat(Struct, frozen=True):
    shape: ReplyShape
    grammar: str | None = None
    thinking: Thinking | None = None
    marker_ids: frozenset[int] = frozenset()  # special tokens that the parser has to see
    markup: tuple[str, ...] = ()  # the tags that the parser takes out of the reply
    is_free_text: bool = False  # any grammar only keeps calls out

    @property
    def is_constrained(self) -> bool:
        return self.grammar is not None and not self.is_free_text

    def new_parser(self) -> OutputParser:
        return OutputParser(self.shape)


class ChatFormat:
    """Thread-safe. Templates and grammars take time, so call it off the event loop."""

    def __init__(self, tokenizer: Tokenizer, model_type: str, settings: ChatSettings, limits: Limits) -> None:
        check_parser_names(settings)
        self._tokenizer = tokenizer
        self.prompts = prompts = PromptRenderer(tokenizer, model_type, settings, limits)
        self.render = prompts.render
        self.template = prompts.template
        self._dialect = prompts.dialect
        self._thinks = prompts.thinks
        if settings.reasoning_parser is not None:
            self._thinks = settings.reasoning_parser != "none"
        thought_tags = (THINK_START, THINK_END) if self._thinks else ()
        self._thought_markup = self._with_special_ids(thought_tags)
        self._all_markup = self._with_special_ids((*thought_tags, *self._dialect.markup))
        self._grammars = GrammarBuilder(tokenizer, self._dialect, limits)

    def reply_format(
        self,
        chat: Chat | None,
        prompt_ids: Sequence[int],
        constraint: Constraint | None,
        thinking_budget: int | None,
    ) -> ReplyFormat:
        """Without a chat, the reply is not parsed, but a grammar still waits for an open thought to end."""
        grammar = self._grammars.build(constraint, chat)
        tools = callable_tools(chat) if chat else []
        is_guided = grammar.text is not None or thinking_budget is not None
        thought = self._thought(chat, prompt_ids) if chat is not None or is_guided else "none"
        # A grammar that only keeps calls out takes a thought as it takes any text.
        must_wait = thinking_budget is not None or constraint is not None or bool(tools)
        thinking = self._thinking(thought, thinking_budget, must_wait) if is_guided else None
        if chat is None:
            waits = thought == "open" or grammar.text is None
            return ReplyFormat(ReplyShape(), grammar.text, thinking if waits else None)
        opener = self._dialect.blocks[0].opener
        shape = ReplyShape(
            thought=thought,
            dialect=self._dialect if tools else None,
            schemas={tool.name: tool.parameters or {} for tool in tools},
            parallel_calls=chat.parallel_tool_calls,
            enforced=grammar.text is not None,
            calls_alone=grammar.text is not None and (constraint is not None or not opener),
            text_parameters=grammar.text_parameters,
        )
        markup, marker_ids = self._all_markup if tools else self._thought_markup
        return ReplyFormat(
            shape, grammar.text, thinking, marker_ids, markup, constraint is None and not tools
        )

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

    def _thinking(self, thought: Thought, budget: int | None, must_wait: bool) -> Thinking | None:
        start, end = self._tokenizer.token_id(THINK_START), self._tokenizer.token_id(THINK_END)
        if thought != "none" and start is not None and end is not None:
            return Thinking(start, end, already_open=thought == "open", budget=budget)
        if must_wait and (thought == "open" or (thought == "possible" and budget is not None)):
            field = "response_format" if budget is None else "thinking_token_budget"
            raise InvalidRequest(f"needs thinking turned off, as this model has no {THINK_END} token", field)
        return None

    def _with_special_ids(self, tags: tuple[str, ...]) -> tuple[tuple[str, ...], frozenset[int]]:
        return tags, self._tokenizer.special_ids.intersection(self._tokenizer.encode(" ".join(tags), False))


def check_parser_names(settings: ChatSettings) -> None:
    reasoning_parser = settings.reasoning_parser and settings.reasoning_parser.replace("-", "_")  # SGLang's
    for flag, name, names in (
        ("--tool-call-parser", settings.tool_call_parser, tuple(DIALECTS)),
        ("--reasoning-parser", reasoning_parser, _REASONING_PARSERS),
    ):
        if name is not None and name not in names:
            raise StartupError(f"{flag} {name} is unknown; leave it out, or use one of {', '.join(names)}.")
