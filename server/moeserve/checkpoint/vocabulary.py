"""Makes a tokenizer.json from Kimi's tiktoken vocabulary, so that the checkpoint's own code is never run."""

import base64
from itertools import pairwise
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, pre_tokenizers

from moeserve.checkpoint.json_file import read_json
from moeserve.errors import StartupError

_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
# Byte-level vocabularies spell printable bytes as themselves, and the rest from U+0100 on.
BYTE_SPELLINGS = {byte: chr(byte) for byte in _PRINTABLE} | {
    byte: chr(256 + index) for index, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))
}

# How Kimi cuts a text into words. The vocabulary file does not say, so no other family's can be read.
_LEAD, _ENDING = r"[^\r\n\p{L}\p{N}]?", r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
KIMI_WORDS = (
    rf"\p{{Han}}+|{_LEAD}{_UPPER}*{_LOWER}+{_ENDING}|{_LEAD}{_UPPER}+{_LOWER}*{_ENDING}"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_RESERVED_IDS = 256  # after the vocabulary


def with_tokenizer_json(folder: Path, scratch: Path) -> Path:
    """The folder itself, unless it has only Kimi's vocabulary: then a folder of links to it, in `scratch`."""
    vocabulary = folder / "tiktoken.model"
    if (folder / "tokenizer.json").exists() or not vocabulary.is_file():
        return folder
    config = read_json(folder / "tokenizer_config.json")
    if "tokenization_kimi." not in str(config.get("auto_map")):
        return folder
    converted = scratch / "tokenizer"
    converted.mkdir()
    for path in folder.iterdir():
        if path.name != "tokenizer.json":  # a broken link
            (converted / path.name).symlink_to(path.absolute())
    _build(_read_ranks(vocabulary), config).save(str(converted / "tokenizer.json"), pretty=False)
    return converted


def _read_ranks(path: Path) -> dict[str, int]:
    """Each token's id, which is also its place in the order of merging."""
    ranks = {}
    for number, line in enumerate(path.read_text("utf-8-sig", errors="replace").splitlines(), 1):
        try:
            if line.strip():
                token, rank = line.split()
                ranks[base64.b64decode(token, validate=True).decode("latin-1")] = int(rank)
        except ValueError:
            raise StartupError(f"{path} is damaged: line {number} is not a token and its rank.") from None
    if sorted(ranks.values()) != list(range(len(ranks))) or any(chr(b) not in ranks for b in range(256)):
        raise StartupError(f"{path} is damaged: some tokens are missing.")
    return {token.translate(BYTE_SPELLINGS): rank for token, rank in ranks.items()}


def _build(ranks: dict[str, int], config: dict[str, Any]) -> Tokenizer:
    halves = (_last_merge(token, ranks) for token in sorted(ranks, key=ranks.__getitem__))
    merges = [(parts[0], parts[1]) for parts in halves if len(parts) == 2]
    tokenizer = Tokenizer(models.BPE(ranks, merges, ignore_merges=True))
    words = pre_tokenizers.Split(Regex(KIMI_WORDS), "isolated")
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [words, pre_tokenizers.ByteLevel(False, use_regex=False)]
    )
    tokenizer.decoder = decoders.ByteLevel()
    named = config.get("added_tokens_decoder") or {}
    for token_id in range(len(ranks), len(ranks) + _RESERVED_IDS):
        token = named.get(str(token_id)) or {"content": f"<|reserved_token_{token_id}|>", "special": True}
        added = AddedToken(token["content"], special=token.get("special", False), normalized=False)
        tokenizer.add_tokens([added])
    if lost := [t["content"] for i, t in named.items() if tokenizer.token_to_id(t["content"]) != int(i)]:
        raise StartupError(f"tokenizer_config.json gives {lost[0]} an id that does not fit tiktoken.model.")
    return tokenizer


def _last_merge(token: str, ranks: dict[str, int]) -> list[str]:
    """The two parts that tiktoken joins to make the token, or more if it never does."""
    parts, never = list(token), len(ranks)
    while len(parts) > 2:
        joined = [ranks.get(left + right, never) for left, right in pairwise(parts)]
        if (best := min(joined)) == never:
            break
        at = joined.index(best)
        parts[at : at + 2] = [parts[at] + parts[at + 1]]
    return parts
