"""Removes look-aheads from a regular expression, or complements it, by way of a DFA.

The DFA's states are Brzozowski derivatives, for which a look-ahead is just a conjunction. State elimination
then turns it back into an expression.
"""

from itertools import pairwise, product
from typing import Any

from moeserve.frontend.chat.schema.errors import Budget, Unenforceable
from moeserve.frontend.chat.schema.regex_syntax import ANY, LAST, Ranges, Terms, write_ranges

# True, False, ("terms", Terms), ("not", formula), or ("and" | "or", frozenset of formulas).
# It says what the rest of the string must be.
Formula = Any
Edges = dict[int, dict[int, str]]

_ANYTHING: Terms = (("repeat", (("set", ANY),), 0, None),)
_MAX_STATES = 400
_MAX_LENGTH = 40_000
_START, _END = -1, -2


def plain_pattern(terms: Terms, negated: bool, budget: Budget) -> str | None:
    """A pattern for the strings in which `terms` is found, or is not. None if there are no such strings."""
    found = ("terms", _ANYTHING + terms + _ANYTHING)
    cuts = sorted({0, 0xD800, 0xE000, LAST + 1, *_boundaries(terms)})
    letters = [(low, high - 1) for low, high in pairwise(cuts) if not 0xD800 <= low < 0xE000]
    moves, accepts = _explore(_negation(found) if negated else found, letters, budget)
    groups = _equivalent_states(moves, accepts, budget)

    edges: Edges = {_START: {groups[0]: ""}}
    for state, group in enumerate(groups):
        by_target: dict[int, list[tuple[int, int]]] = {}
        for letter, target in zip(letters, moves[state], strict=True):
            by_target.setdefault(groups[target], []).append(letter)
        edges[group] = {target: write_ranges(tuple(ranges)) for target, ranges in by_target.items()}
        if accepts[state]:
            edges[group][_END] = ""
    pattern = _eliminate(edges, budget)
    return None if pattern is None else f"^{pattern}$"


def _boundaries(terms: Terms) -> set[int]:
    found: set[int] = set()
    for kind, *operands in terms:
        if kind == "set":
            found.update(bound for low, high in operands[0] for bound in (low, high + 1))
        elif operands:
            found.update(*map(_boundaries, operands[0] if kind == "either" else operands[:1]))
    return found


def _explore(
    first: Formula, letters: list[tuple[int, int]], budget: Budget
) -> tuple[list[list[int]], list[bool]]:
    """State 0 is never re-entered, since only there can `^` match."""
    states, numbers = [first], dict[Formula, int]()
    moves, accepts = [], []
    for number, state in enumerate(states):
        row = []
        for low, _ in letters:
            target = _Derivative(low, number == 0, budget).of(state)
            if target not in numbers:
                numbers[target] = len(states)
                states.append(target)
            row.append(numbers[target])
        if len(states) > _MAX_STATES:
            raise Unenforceable("it is too complex")
        moves.append(row)
        accepts.append(_Derivative(None, number == 0, budget).of(state))
    return moves, accepts


class _Derivative:
    """What must follow one character. For None, whether the string may end here."""

    def __init__(self, character: int | None, at_start: bool, budget: Budget) -> None:
        self._character, self._at_start, self._budget = character, at_start, budget

    def of(self, formula: Formula) -> Formula:
        match formula:
            case ("terms", terms):
                return self._of_terms(terms, ())
            case ("not", inner):
                return _negation(self.of(inner))
            case (operator, parts):
                return _joined(operator, [self.of(part) for part in parts])
        return formula

    def _of_terms(self, terms: Terms, path: tuple[Terms, ...]) -> Formula:
        self._budget.spend(1 + (len(terms) + len(path)) // 16)
        if not terms:
            return self._character is None
        if terms in path:  # a repeat has matched the empty string
            return False
        rest, path = terms[1:], (*path, terms)
        match terms[0]:
            case ("set", ranges):
                return self._is_in(ranges) and (rest == _ANYTHING or ("terms", rest))
            case ("either", options):
                return _joined("or", [self._of_terms(option + rest, path) for option in options])
            case ("repeat", body, least, most):
                again = ("repeat", body, max(least - 1, 0), None if most is None else most - 1)
                taken = most != 0 and self._of_terms((*body, again, *rest), path)
                return _joined("or", [taken, least == 0 and self._of_terms(rest, path)])
            case ("ahead", body, is_positive):
                seen = self._of_terms(body + _ANYTHING, ())
                return _joined("and", [seen if is_positive else _negation(seen), self._of_terms(rest, path)])
            case ("start",):
                return self._at_start and self._of_terms(rest, path)
        return self._character is None and self._of_terms(rest, path)

    def _is_in(self, ranges: Ranges) -> bool:
        return self._character is not None and any(low <= self._character <= high for low, high in ranges)


def _negation(formula: Formula) -> Formula:
    return not formula if isinstance(formula, bool) else ("not", formula)


def _joined(operator: str, parts: list[Formula]) -> Formula:
    decisive, flat = operator == "or", set[Formula]()
    for part in parts:
        if part is decisive:
            return decisive
        if not isinstance(part, bool):
            flat |= part[1] if part[0] == operator else {part}
    return (operator, frozenset(flat)) if len(flat) > 1 else flat.pop() if flat else not decisive


def _equivalent_states(moves: list[list[int]], accepts: list[bool], budget: Budget) -> list[int]:
    """Moore's minimisation: a group for each state."""
    groups = list(map(int, accepts))
    while True:
        budget.spend(len(moves))
        numbers: dict[tuple[int, ...], int] = {}
        rows = ((groups[state], *(groups[target] for target in row)) for state, row in enumerate(moves))
        finer = [numbers.setdefault(row, len(numbers)) for row in rows]
        if len(numbers) == len(set(groups)):
            return finer
        groups = finer


def _eliminate(edges: Edges, budget: Budget) -> str | None:
    while len(edges) > 1:
        sources: dict[int, list[int]] = {state: [] for state in edges if state != _START}
        for source, targets in edges.items():
            budget.spend()
            for target in targets.keys() - {source, _END}:
                sources[target].append(source)
        state = min(sources, key=lambda state: len(sources[state]) * len(edges[state].keys() - {state}))
        leaving = edges.pop(state)
        loop = f"(?:{leaving.pop(state)})*" if state in leaving else ""
        entering = {source: edges[source].pop(state) for source in sources[state]}
        for (source, before), (target, after) in product(entering.items(), leaving.items()):
            way, other = before + loop + after, edges[source].get(target)
            edges[source][target] = way = way if other is None else f"(?:{other}|{way})"
            budget.spend(1 + len(way) // 256)
            if len(way) > _MAX_LENGTH:
                raise Unenforceable("it is too complex")
    return edges[_START].get(_END)
