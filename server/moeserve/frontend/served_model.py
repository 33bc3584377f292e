"""What the API process knows of the model: its text files, and the sizes that the ranks settled on."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import msgspec

from moeserve.checkpoint.json_file import read_json
from moeserve.config import Settings
from moeserve.errors import StartupError
from moeserve.frontend.chat.chat_format import ChatFormat
from moeserve.frontend.errors import InvalidRequest
from moeserve.frontend.input.validation import check_sampling
from moeserve.frontend.request import Sampling
from moeserve.frontend.tokenizer import Tokenizer
from moeserve.ipc.images import ImageFormat
from moeserve.ipc.protocol import RankReady

# generation_config.json's names, and ours.
_DEFAULTED = {
    "max_new_tokens": "max_tokens",
    "temperature": "temperature",
    "top_p": "top_p",
    "top_k": "top_k",
    "min_p": "min_p",
    "presence_penalty": "presence_penalty",
    "frequency_penalty": "frequency_penalty",
    "repetition_penalty": "repetition_penalty",
}


@dataclass(frozen=True)
class ModelText:
    """The part that can be read while the weights load."""

    folder: Path  # the tokenizer's
    config: dict[str, Any]
    tokenizer: Tokenizer
    chat_format: ChatFormat
    defaults: dict[str, Any]  # by the names of Sampling's fields
    eos_token_ids: tuple[int, ...]

    def served_by(self, rank: RankReady) -> "ServedModel":
        eos = tuple(token_id for token_id in self.eos_token_ids if token_id < rank.vocab_size)
        fields = vars(replace(self, eos_token_ids=eos))
        return ServedModel(
            **fields,
            vocab_size=rank.vocab_size,
            max_model_len=rank.max_model_len,
            takes_snapshots=rank.takes_snapshots,
            image_format=rank.image_format,
        )


@dataclass(frozen=True)
class ServedModel(ModelText):
    vocab_size: int
    max_model_len: int
    takes_snapshots: bool = False
    image_format: ImageFormat | None = None


def load_model_text(settings: Settings, folder: Path, tokenizer_folder: Path) -> ModelText:
    tokenizer = Tokenizer(tokenizer_folder)
    config = read_json(folder / "config.json") | settings.model.hf_overrides
    generation_config = read_json(folder / "generation_config.json")
    return ModelText(
        folder=tokenizer_folder,
        config=config,
        tokenizer=tokenizer,
        chat_format=ChatFormat(tokenizer, str(config.get("model_type", "")), settings.chat, settings.limits),
        defaults=_sampling_defaults(settings, generation_config),
        eos_token_ids=_eos_token_ids(tokenizer, config, generation_config),
    )


def _sampling_defaults(settings: Settings, published: dict[str, Any]) -> dict[str, Any]:
    source = settings.chat.generation_config
    if source == "vllm":
        published = {}
    elif source != "auto":
        path = Path(source) / "generation_config.json"
        if not path.is_file():
            raise StartupError(
                f"--generation-config must be `auto`, `vllm` or a folder, but {path} is missing."
            )
        published = read_json(path)
    merged = published | settings.chat.override_generation_config
    defaults = {ours: merged[theirs] for theirs, ours in _DEFAULTED.items() if merged.get(theirs) is not None}
    try:
        checked = msgspec.convert(defaults, Sampling, strict=False)
        check_sampling(checked, settings.limits)
    except (msgspec.ValidationError, InvalidRequest) as error:
        raise StartupError(f"The sampling defaults (generation_config.json) are not valid: {error}") from None
    return {name: getattr(checked, name) for name in defaults}


def _eos_token_ids(
    tokenizer: Tokenizer, config: dict[str, Any], generation: dict[str, Any]
) -> tuple[int, ...]:
    sources = (generation, config, config.get("text_config") or {})
    listed: Any = next((each["eos_token_id"] for each in sources if each.get("eos_token_id") is not None), [])
    ids = list(listed) if isinstance(listed, list) else [listed]
    if not all(isinstance(token_id, int) and token_id >= 0 for token_id in ids):
        raise StartupError(
            f"The checkpoint's eos_token_id must be a token id or a list of them, not {listed!r}."
        )
    if tokenizer.eos_token and (own := tokenizer.token_id(tokenizer.eos_token)) is not None:
        ids.append(own)
    return tuple(dict.fromkeys(ids))
