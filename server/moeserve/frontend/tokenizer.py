"""The checkpoint's tokenizer, and the bytes that each of its tokens stands for."""

import re
from pathlib import Path

import tokenizers

from moeserve.checkpoint.json_file import read_json
from moeserve.checkpoint.vocabulary import BYTE_SPELLINGS
from moeserve.errors import StartupError
from moeserve_files import read_text

_BYTE_FALLBACK = re.compile(r"<0x([0-9A-Fa-f]{2})>")


class TokenBytes(dict[int, bytes]):
    """What each token adds to a text that is under way. An id outside the vocabulary adds nothing."""

    def __init__(self, backend: tokenizers.Tokenizer) -> None:
        self._backend = backend
        byte_level = isinstance(backend.decoder, tokenizers.decoders.ByteLevel)
        self._alphabet = {char: byte for byte, char in BYTE_SPELLINGS.items()} if byte_level else {}
        self._falls_back_to_bytes = getattr(backend.model, "byte_fallback", False)

    def __missing__(self, token_id: int) -> bytes:
        self[token_id] = piece = self._look_up(token_id)
        return piece

    def _look_up(self, token_id: int) -> bytes:
        token = self._backend.id_to_token(token_id)
        if token is None:
            return b""
        if self._alphabet:
            spelt_in_bytes = all(char in self._alphabet for char in token)
            return bytes(self._alphabet[char] for char in token) if spelt_in_bytes else token.encode()
        if self._falls_back_to_bytes and (match := _BYTE_FALLBACK.fullmatch(token)):
            return bytes.fromhex(match[1])
        # Other decoders treat a text's first token differently, so take what a second copy adds.
        once, twice = (self._backend.decode([token_id] * n, skip_special_tokens=False) for n in (1, 2))
        return twice[len(once) :].encode()


class Tokenizer:
    """Safe to share between threads; encoding releases the GIL."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.backend = _load_backend(folder / "tokenizer.json")
        self.config = read_json(folder / "special_tokens_map.json") | read_json(
            folder / "tokenizer_config.json"
        )
        self.bos_token = self._named_token("bos_token")
        self.eos_token = self._named_token("eos_token")
        self.pad_token = self._named_token("pad_token")
        added = self.backend.get_added_tokens_decoder()
        self.special_ids = frozenset(token_id for token_id, token in added.items() if token.special)
        self.token_bytes = TokenBytes(self.backend)
        self._lead = self._missing_bos()

    def _missing_bos(self) -> list[int]:
        """DeepSeek asks for its BOS only in tokenizer_config.json, which Llama's tokenizer class obeys."""
        obeyed = str(self.config.get("tokenizer_class")).startswith("LlamaTokenizer")
        bos = self.token_id(self.bos_token or "") if obeyed and self.config.get("add_bos_token") else None
        return [] if bos is None or self.backend.encode("").ids[:1] == [bos] else [bos]

    def _named_token(self, name: str) -> str | None:
        token = self.config.get(name)
        content = token.get("content") if isinstance(token, dict) else token
        return content if isinstance(content, str) else None

    def token_id(self, token: str) -> int | None:
        return self.backend.token_to_id(token)

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        ids: list[int] = self.backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids
        return self._lead + ids if add_special_tokens and self._lead else ids

    def decode(self, token_ids: list[int], skip_special_tokens: bool = False) -> str:
        return self.backend.decode_batch([token_ids], skip_special_tokens=skip_special_tokens)[0]


def _load_backend(path: Path) -> tokenizers.Tokenizer:
    if not path.is_file():
        raise StartupError(
            f"{path.parent} has no tokenizer.json; name a folder that has one with --tokenizer."
        )
    try:
        backend = tokenizers.Tokenizer.from_str(read_text(path))
    except Exception as error:  # the library raises no narrower type
        raise StartupError(f"{path} is damaged: {error}.") from None
    backend.no_truncation()  # some checkpoints keep these from their training
    backend.no_padding()
    return backend
