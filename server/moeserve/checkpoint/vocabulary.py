"""Gives every process one complete tokenizer.json, without ever running the checkpoint's own code."""

import base64
import re
from itertools import pairwise
from pathlib import Path
from typing import Any

import msgspec
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, pre_tokenizers

from moeserve.checkpoint.json_file import read_json
from moeserve.errors import StartupError
from moeserve_files import read_text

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
_KIMI_CODE = re.compile(r"tokenization_(kimi|moonshot)\.")  # Moonlight's has the second name
_CHAT_MARKER = re.compile(r"<\|(?:im_|tool_call)\w+\|>")


class _Added(msgspec.Struct):
    content: str
    special: bool = False
    single_word: bool = False
    lstrip: bool = False
    rstrip: bool = False
    normalized: bool = False


def with_tokenizer_json(folder: Path, scratch: Path) -> Path:
    """The folder itself if its tokenizer.json will do, or else a folder of links to it, in `scratch`."""
    file, config = folder / "tokenizer.json", read_json(folder / "tokenizer_config.json")
    content = _completed(file, config) if file.exists() else _from_kimi(folder, config)
    if content is None:
        return folder
    converted = scratch / "tokenizer"
    converted.mkdir()
    for path in folder.iterdir():
        if path.name != file.name:
            (converted / path.name).symlink_to(path.absolute())
    (converted / file.name).write_bytes(content)
    return converted


def _named_tokens(config: dict[str, Any]) -> dict[int, _Added]:
    try:
        return msgspec.convert(config.get("added_tokens_decoder") or {}, dict[int, _Added], strict=False)
    except msgspec.ValidationError as error:
        raise StartupError(f"tokenizer_config.json's added_tokens_decoder is not valid: {error}.") from None


def _completed(file: Path, config: dict[str, Any]) -> bytes | None:
    """The file with the tokens that only the config lists, as transformers adds them; None if it has all."""
    try:
        named = _named_tokens(config)
        parts = msgspec.json.decode(read_text(file), type=dict[str, msgspec.Raw])
        added = msgspec.json.decode(parts["added_tokens"])
        known = {token["content"] for token in added}
    except (OSError, ValueError, KeyError, TypeError, StartupError):
        return None  # the file may still do; if not, loading it says why
    missing = [
        {"id": i, **msgspec.to_builtins(t)} for i, t in sorted(named.items()) if t.content not in known
    ]
    return msgspec.json.encode({**parts, "added_tokens": added + missing}) if missing else None


def _from_kimi(folder: Path, config: dict[str, Any]) -> bytes | None:
    vocabulary = folder / "tiktoken.model"
    if not vocabulary.is_file() or not _KIMI_CODE.search(str(config.get("auto_map"))):
        return None
    tokenizer = _build(_read_ranks(vocabulary))
    _add_named_tokens(tokenizer, _named_tokens(config))
    _check_markers(tokenizer, folder, config)
    return tokenizer.to_str().encode()


def _read_ranks(path: Path) -> dict[str, int]:
    """Each token's id, which is also its place in the order of merging."""
    ranks = {}
    for number, line in enumerate(path.read_text("utf-8-sig", errors="replace").splitlines(), 1):
        if line.startswith("version https://git-lfs"):
            raise StartupError(f"{path} is a Git LFS pointer and not the vocabulary: run `git lfs pull`.")
        try:
            if line.strip():
                token, rank = line.split()
                ranks[base64.b64decode(token, validate=True).decode("latin-1")] = int(rank)
        except ValueError:
            raise StartupError(f"{path} is damaged: line {number} is not a token and its rank.") from None
    if sorted(ranks.values()) != list(range(len(ranks))) or any(chr(b) not in ranks for b in range(256)):
        raise StartupError(f"{path} is damaged: some tokens are missing.")
    return {token.translate(BYTE_SPELLINGS): rank for token, rank in ranks.items()}


def _build(ranks: dict[str, int]) -> Tokenizer:
    halves = (_last_merge(token, ranks) for token in sorted(ranks, key=ranks.__getitem__))
    merges = [(parts[0], parts[1]) for parts in halves if len(parts) == 2]
    tokenizer = Tokenizer(models.BPE(ranks, merges, ignore_merges=True))
    words = pre_tokenizers.Split(Regex(KIMI_WORDS), "isolated")
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [words, pre_tokenizers.ByteLevel(False, use_regex=False)]
    )
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def _add_named_tokens(tokenizer: Tokenizer, named: dict[int, _Added]) -> None:
    first = tokenizer.get_vocab_size()
    # A fine-tune's own tokens follow the reserved ids, of which some releases have two more.
    own = (token_id + 1 for token_id in named if token_id < first + _RESERVED_IDS + 2 + len(named))
    for token_id in range(first, max([first + _RESERVED_IDS, *own])):
        token = named.get(token_id) or _Added(f"<|reserved_token_{token_id}|>", special=True)
        tokenizer.add_tokens([AddedToken(token.content, special=token.special, normalized=False)])
    if lost := [token.content for i, token in named.items() if tokenizer.token_to_id(token.content) != i]:
        raise StartupError(f"tokenizer_config.json gives {lost[0]} an id that does not fit tiktoken.model.")


def _check_markers(tokenizer: Tokenizer, folder: Path, config: dict[str, Any]) -> None:
    """Some releases of Kimi's tokenizer forget markers when they are saved again. Those would become text."""
    file = folder / "chat_template.jinja"
    template = file.read_text("utf-8", errors="replace") if file.is_file() else config.get("chat_template")
    if lost := [m for m in _CHAT_MARKER.findall(str(template)) if tokenizer.token_to_id(m) is None]:
        raise StartupError(
            f"The chat template uses {lost[0]}, but {folder / 'tokenizer_config.json'} gives it no id; "
            "name the original model with --tokenizer."
        )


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
