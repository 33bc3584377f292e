"""Counts the MaskBench schemas that compile, and the test instances that their grammars judge wrongly.

The data is `maskbench/data` in github.com/guidance-ai/jsonschemabench. Any tokenizer will do.
"""

import argparse
import json
import random
import re
from collections import Counter
from pathlib import Path

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from moeserve.config.api import Limits
from moeserve.frontend.chat.conversation import Constraint
from moeserve.frontend.chat.grammar.builder import GrammarBuilder
from moeserve.frontend.chat.parsers.dialects import HERMES
from moeserve.frontend.errors import InvalidRequest
from moeserve.frontend.tokenizer import Tokenizer
from moeserve.ipc.grammar import PARSER_LIMITS


def allows(matcher: LLMatcher, tokens: list[int]) -> bool:
    copy = matcher.deep_copy()
    return copy.try_consume_tokens(tokens) == len(tokens) and copy.is_accepting()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("tokenizer", type=Path, help="a folder with a tokenizer.json")
    parser.add_argument("--draws", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    builder = GrammarBuilder(Tokenizer(options.tokenizer), HERMES, Limits())
    tokenizer = LLTokenizer((options.tokenizer / "tokenizer.json").read_text())

    counts: Counter[str] = Counter()
    causes: Counter[str] = Counter()
    for path in random.Random(options.seed).sample(sorted(options.data.glob("*.json")), options.draws):
        case = json.loads(path.read_bytes())
        try:
            grammar = builder.build(Constraint("json_schema", case["schema"]), None).text
        except InvalidRequest as error:
            cause = str(error).partition(": ")[2]
            causes[re.sub(r"(pattern|\$ref) .*", r"\1", cause)[:90]] += 1
            print(f"{path.name}: {cause}")
            continue
        assert grammar is not None
        counts["schemas compiled"] += 1
        matcher = LLMatcher(tokenizer, grammar, log_level=0, limits=LLParserLimits(**PARSER_LIMITS))
        for number, test in enumerate(case.get("tests", [])):
            allowed = allows(matcher, tokenizer.tokenize_str(json.dumps(test["data"], ensure_ascii=False)))
            verdict = (
                f"{'valid' if test['valid'] else 'invalid'} instances {'allowed' if allowed else 'refused'}"
            )
            counts[verdict] += 1
            if allowed != test["valid"]:
                print(f"{path.name}, instance {number}: among the {verdict}")

    print(f"\nOf {options.draws} draws:")
    counts["invalid instances allowed"] += 0
    for label, count in [*sorted(counts.items()), *causes.most_common()]:
        print(f"{count:6} {label}")


if __name__ == "__main__":
    main()
