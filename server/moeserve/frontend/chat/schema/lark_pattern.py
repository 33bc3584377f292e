"""A Lark grammar without recursion, as a schema's pattern.

A custom tool's input is a JSON string, in which llguidance can follow a pattern but not a grammar.
"""

import json
import re

from moeserve.frontend.chat.schema.errors import Budget, Unenforceable

_STRING = r'"(?:\\.|[^"\\\n])*+"'
_TERMINAL = re.compile(rf"{_STRING}i?|/(?:\\.|[^/\\\n])++/[a-z]*")
# A terminal that is left open takes the rest of its line, so that no text is read twice.
_TOKEN = re.compile(
    rf'(?://|#).*|{_TERMINAL.pattern}|["/].*|~ *+\d+(?: *+\.\. *+\d+)?|\{{[\d,]++\}}|->|\.\.|%?\w+|\n|\S'
)
_NAME = re.compile(r"[A-Za-z_]\w*")
_CLOSERS = {"(": ")", "[": "]"}
_MAX_DEPTH = 100

_DECIMAL, _EXPONENT = r"(?:\d+\.\d*|\.\d+)", r"[eE][+-]?\d+"
_FLOAT = rf"(?:\d+{_EXPONENT}|{_DECIMAL}(?:{_EXPONENT})?)"
_UNSIGNED = {"INT": r"\d+", "FLOAT": _FLOAT, "NUMBER": rf"(?:\d+|{_FLOAT})"}
_COMMON = {
    **_UNSIGNED,
    **{f"SIGNED_{name}": f"[+-]?{pattern}" for name, pattern in _UNSIGNED.items()},
    **{
        "DIGIT": r"\d",
        "HEXDIGIT": "[0-9a-fA-F]",
        "DECIMAL": _DECIMAL,
        "ESCAPED_STRING": r'"(?:\\.|[^"\\])*"',
    },
    **{"LCASE_LETTER": "[a-z]", "UCASE_LETTER": "[A-Z]", "LETTER": "[a-zA-Z]", "WORD": "[a-zA-Z]+"},
    **{"CNAME": "[a-zA-Z_][a-zA-Z0-9_]*", "WS": r"[ \t\f\r\n]+", "WS_INLINE": r"[ \t]+"},
    **{"CR": r"\r", "LF": r"\n", "NEWLINE": r"(?:\r?\n)+"},
}


def lark_pattern(grammar: str, budget: Budget) -> str:
    budget.spend(len(grammar) // 4)
    return f"^{_Converter(grammar, budget).pattern()}$"


def _statements(grammar: str) -> list[list[str]]:
    """Each is a line, with the lines that continue it."""
    statements: list[list[str]] = []
    starts_line, open_groups = True, 0
    for token in _TOKEN.findall(grammar):
        if token == "\n":
            starts_line = not open_groups
        elif not token.startswith(("//", "#")):
            if not statements or (starts_line and token != "|"):
                statements.append([])
            statements[-1].append(token)
            starts_line = False
            open_groups += (token in _CLOSERS) - (token in _CLOSERS.values())
    return statements


class _Converter:
    def __init__(self, grammar: str, budget: Budget) -> None:
        self._budget = budget
        self._bodies: dict[str, list[str]] = {}
        self._patterns: dict[str, str] = {}
        self._open: set[str] = set()
        ignored = []
        for statement in _statements(grammar):
            match statement[statement[0] in "?!" :]:
                case ["%ignore", *body]:
                    ignored.append(body)
                case ["%import", "common", ".", name, "->", alias]:
                    self._import(name, alias)
                case ["%import", "common", ".", name]:
                    self._import(name, name)
                case ["%import", "common", "(", *names, ")"]:
                    for name in names[::2]:
                        self._import(name, name)
                case [name, ":", *body] | [name, ".", _, ":", *body] if _NAME.fullmatch(name):
                    self._bodies[name] = body
                case _:
                    raise Unenforceable(
                        f"its Lark grammar has a line that starts `{' '.join(statement[:4])}`"
                    )
        self._gap = ""
        if ignored:
            self._gap = f"(?:{'|'.join(self._whole(body, '', 0) for body in ignored)})*"

    def pattern(self) -> str:
        return self._named("start", 0)

    def _import(self, name: str, alias: str) -> None:
        if name not in _COMMON:
            raise Unenforceable(f"its Lark grammar imports {name}")
        self._patterns[alias] = f"(?:{_COMMON[name]})"

    def _named(self, name: str, depth: int) -> str:
        if name not in self._patterns:
            if name in self._open or name not in self._bodies:
                problem = "is recursive" if name in self._open else "is not defined"
                raise Unenforceable(f"`{name}` in its Lark grammar {problem}")
            self._open.add(name)
            self._patterns[name] = self._whole(self._bodies[name], "" if name.isupper() else self._gap, depth)
        return self._patterns[name]

    def _whole(self, body: list[str], gap: str, depth: int) -> str:
        return self._group(["", *reversed(body)], "", gap, depth)

    def _group(self, tokens: list[str], closer: str, gap: str, depth: int) -> str:
        """Takes tokens from the end of the list. `gap` is the ignored text that may follow each terminal."""
        if depth > _MAX_DEPTH:
            raise Unenforceable("its Lark grammar nests too deeply")
        parts = [""]
        while (token := tokens.pop()) != closer:
            if token == "->" and len(tokens) > 1:  # an alias only names a node of the parse tree
                tokens.pop()
            elif token == "|":
                parts.append(token)
            elif parts[-1].endswith(")") and (count := _count(token)):
                parts[-1] += count
            else:
                parts.append(self._item(token, tokens, gap, depth + 1))
                self._budget.spend_on_text(parts[-1])
        return f"(?:{''.join(parts)})"

    def _item(self, token: str, tokens: list[str], gap: str, depth: int) -> str:
        if token in _CLOSERS:
            group = self._group(tokens, _CLOSERS[token], gap, depth)
            return f"(?:{group}?)" if token == "[" else group
        if _NAME.fullmatch(token):
            return f"(?:{self._named(token, depth)}{gap if token.isupper() else ''})"
        if not _TERMINAL.fullmatch(token):
            raise Unenforceable(
                f"its Lark grammar has an unexpected {f'`{token}`' if token else 'end of line'}"
            )
        body, _, flags = token[1:].rpartition(token[0])
        if token[0] == '"':
            body = _literal(body)
            if tokens[-1] == ".." and re.fullmatch(_STRING, tokens[-2]):
                tokens.pop()
                body = f"[{body}-{_literal(tokens.pop()[1:-1])}]"
        return f"(?:(?{flags}:{body}){gap})"


def _count(token: str) -> str | None:
    if token.startswith("~"):
        token = "{" + ",".join(re.findall(r"\d+", token)) + "}"
    return token.replace("{,", "{0,") if re.fullmatch(r"[?*+]|\{[\d,]+\}", token) else None


def _literal(quoted: str) -> str:
    try:
        text = json.loads(f'"{quoted}"', strict=False)
    except ValueError:
        raise Unenforceable(f'its Lark grammar has a bad escape in "{quoted}"') from None
    return "".join(letter if letter.isalnum() else f"\\u{{{ord(letter):x}}}" for letter in text)
