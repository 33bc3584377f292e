"""llguidance's limits. The frontend checks a grammar under the same ones that a rank follows it under."""

from typing import Any

# Far above the defaults, which assume that the whole batch waits for every mask.
PARSER_LIMITS: dict[str, Any] = {
    "initial_lexer_fuel": 10_000_000,
    "step_lexer_fuel": 10_000_000,  # about a second
    "step_max_items": 5_000_000,
    "max_items_in_row": 200_000,
    "max_lexer_states": 100_000,  # 1 to 2 KB each; a matcher that reaches this starts a new lexer
    "verbose_errors": False,  # they would quote the reply
}

# A rank tries these first. They hold a matcher to about 10 MB, where those above allow ten times as much.
SMALL_PARSER_LIMITS: dict[str, Any] = PARSER_LIMITS | {
    "initial_lexer_fuel": 2_000_000,
    "step_lexer_fuel": 500_000,
    "step_max_items": 200_000,
    "max_items_in_row": 5_000,
    "max_lexer_states": 10_000,
    "max_grammar_size": 100_000,
}
