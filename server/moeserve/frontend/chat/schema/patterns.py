"""From JSON Schema's patterns and formats to regular expressions that llguidance takes."""

import functools
import re
from itertools import accumulate

from moeserve.frontend.chat.schema import regex_syntax
from moeserve.frontend.chat.schema.automata import plain_pattern
from moeserve.frontend.chat.schema.errors import Budget, Unenforceable

_LOOK_AHEADS = ("(?=", "(?!")
_NOTHING = r"[^\s\S]"
_MAX_REWRITTEN = 4096  # characters

_LEAP_YEAR = r"(?:\d\d(?:0[48]|[2468][048]|[13579][26])|(?:0[48]|[2468][048]|[13579][26])00)"
_YEAR = r"(?:[1-9]\d{3}|0[1-9]\d\d|00[1-9]\d|000[1-9])"
_DAY = r"(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|1\d|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31)"
_DATE = f"(?:{_YEAR}-{_DAY}|{_LEAP_YEAR}-02-29)"
_CLOCK = r"(?:[01]\d|2[0-3]):[0-5]\d"
_TIME = rf"{_CLOCK}:[0-5]\d(?:\.\d+)?(?:[zZ]|[+-]{_CLOCK})"  # without leap seconds, which few readers take
_POINTER = r"(?:/(?:[^/~]|~[01])*)*"


def _references(letters: str) -> tuple[str, str]:
    """RFC 3986's absolute and relative references, with hosts by name."""

    def run(more: str) -> str:
        return rf"(?:[{letters}._~!$&'()*+,;={more}-]|%[0-9a-fA-F]{{2}})"

    path, tail = f"(?:/{run(':@')}*)*", rf"(?:\?{run(':@/?')}*)?(?:#{run(':@/?')}*)?"
    rooted = rf"//(?:{run(':')}*@)?{run('')}*(?::\d*)?{path}|/(?:{run(':@')}+{path})?"
    absolute = rf"[a-zA-Z][a-zA-Z0-9+.-]*:(?:{rooted}|{run(':@')}+{path})?{tail}"
    return absolute, f"(?:{rooted}|{run('@')}+{path})?{tail}"


def _regular_expressions(levels: int) -> str:
    """Those that every engine takes, with groups nested at most so deep."""
    escape = r"\\(?:[^a-zA-Z0-9]|[dDwWsSnrt])"
    member = rf"[^\]\[\\^-]|{escape}|a-[a-z]|A-[A-Z]|[01]-[1-9]"
    atom = rf"[^\\\[\]()|^$*+?{{}}]|{escape}|\[\^?-?(?:{member})+-?\]"
    if levels:
        atom += rf"|\((?:\?[:=!])?{_regular_expressions(levels - 1)}\)"
    count = r"[*+?]|\{\d{1,4},?\}|\{(?:[01],[1-9]\d?|\d,[1-9]\d)\d{0,2}\}"
    count += "".join(rf"|\{{{least},[{least}-9]\}}" for least in range(2, 10))
    return rf"(?:[|^$]|\\[bB]|(?:{atom})(?:(?:{count})\??)?)*"


_URI, _IRI = _references("a-zA-Z0-9"), _references("a-zA-Z0-9\xa0-\ud7ff\uf900-\ufdcf")
_TEMPLATE_TEXT = r"[^\x00-\x20\x7f\"'%<>\\^`{|}]|%[0-9a-fA-F]{2}"
_VARIABLE = r"\w+(?:\.\w+)*(?::[1-9]\d{0,3}|\*)?"

# Those that llguidance lacks or is too lax about. It lets every February have 29 days.
FORMAT_PATTERNS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}[tT]{_TIME}",
    "uri-reference": "|".join(_URI),
    "iri": _IRI[0],
    "iri-reference": "|".join(_IRI),
    "uri-template": rf"(?:{_TEMPLATE_TEXT}|\{{[+#./;?&]?{_VARIABLE}(?:,{_VARIABLE})*\}})*",
    "regex": _regular_expressions(3),
    "json-pointer": _POINTER,
    "relative-json-pointer": rf"(?:0|[1-9]\d*)(?:#|{_POINTER})",
}
# Those that it has, by the name it knows them under.
NATIVE_FORMATS = {
    **{name: name for name in ("duration", "email", "hostname", "ipv4", "ipv6", "uri", "uuid")},
    "idn-email": "email",
    "idn-hostname": "hostname",
}


@functools.cache
def format_pattern(name: str) -> str:
    return rust_syntax(f"^(?:{FORMAT_PATTERNS[name]})$")


def enforceable_patterns(pattern: str, budget: Budget) -> list[str]:
    """Patterns without look-aheads. A string matches the given one if it matches them all."""
    tokens = regex_syntax.TOKEN.findall(pattern)
    if not set(tokens) & {*_LOOK_AHEADS, "(?<=", "(?<!"}:
        return [rust_syntax(pattern)]
    if len(pattern) > _MAX_REWRITTEN:
        raise Unenforceable("it is too complex")
    depths = list(accumulate((token[0] == "(") - (token == ")") for token in tokens))
    is_anchored = tokens[0] == "^" and ("|", 0) not in zip(tokens, depths, strict=True)
    if is_anchored and tokens[1] in _LOOK_AHEADS and 0 in depths[1:]:
        # A look-ahead at the start is a pattern of its own, which keeps each DFA small or spares it.
        end = depths.index(0, 1)
        if not re.match(r"[*+?{]", rest := "".join(tokens[end + 1 :])):
            ahead = f"^(?:{''.join(tokens[2:end])})"
            first = enforceable_patterns(ahead, budget) if tokens[1] == "(?=" else [complement(ahead, budget)]
            return first + enforceable_patterns(f"^{rest}", budget)
    return [plain_pattern(regex_syntax.parse(pattern), False, budget) or _NOTHING]


def complement(pattern: str, budget: Budget) -> str:
    """A pattern for the strings that do not match."""
    return plain_pattern(regex_syntax.parse(pattern), True, budget) or _NOTHING


def none_of(texts: list[str], budget: Budget) -> str:
    return plain_pattern((("either", tuple(map(regex_syntax.literal, texts))),), True, budget) or _NOTHING


def rust_syntax(pattern: str) -> str:
    """Rust refuses ECMAScript's `[\\w-.]` and lone braces, and misreads `[a&&b]`."""
    tokens = regex_syntax.TOKEN.findall(pattern)
    for index, token in enumerate(tokens):
        if token == "{" and re.match(r"\{\d", "".join(tokens[index : index + 2])):
            continue  # a count that is too large, which must stay an error
        is_class = token[0] == "[" and len(token) > 1 and "[:" not in token
        if is_class and re.fullmatch(r"\[(?:\w-\w|[^\[\\&~^-])+\]", token):
            continue
        if is_class or token in ("{", "}") or re.fullmatch(r"\\(?:[^\w\s]|[_0]|c[a-zA-Z])", token):
            try:
                tokens[index] = regex_syntax.write_ranges(regex_syntax.ranges_of(token))
            except Unenforceable:  # llguidance knows \p{...}, and names what it does not know
                tokens[index] = token.replace("[^", r"[^\x00", 1)  # see write_ranges
    return "".join(tokens)


def single_pattern(pattern: str, budget: Budget) -> str:
    """As `enforceable_patterns`, for where only one pattern may stand."""
    first, *others = enforceable_patterns(pattern, budget)
    return (plain_pattern(regex_syntax.parse(pattern), False, budget) or _NOTHING) if others else first
