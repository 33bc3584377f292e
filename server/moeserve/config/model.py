"""Which checkpoint to serve, and in which number formats."""

from typing import Annotated, Any, Literal

from moeserve.config.section import Section, flag

DEFAULT_MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
MAX_IMAGES = 999
# vLLM's kinds of input. Limits on all but the first change nothing, since those are refused.
MODALITIES = {"image", "video", "audio", "vision_chunk"}


class ModelSettings(Section, frozen=True):
    model: Annotated[str, flag("a checkpoint folder or a Hugging Face name", "--model-path")] = DEFAULT_MODEL
    revision: Annotated[str | None, flag("the branch, tag or commit to download")] = None
    download_dir: Annotated[str | None, flag("where downloads go, in place of the Hugging Face cache")] = None
    tokenizer: Annotated[str | None, flag("a folder or name to take the tokenizer from instead")] = None
    load_format: Annotated[
        Literal["auto", "safetensors", "dummy"], flag("`dummy` makes random weights from the config alone")
    ] = "auto"
    hf_overrides: Annotated[dict[str, Any], flag("JSON laid over config.json")] = {}
    dtype: Annotated[Literal["auto", "bfloat16", "float32"], flag("the type of activations")] = "auto"
    quantization: Annotated[str | None, flag("`fp8` or `nvfp4` quantises while loading", "-q")] = None
    activation_quantization: Annotated[
        Literal["auto", "none"], flag("`none` feeds quantised weights with unquantised activations")
    ] = "auto"
    max_model_len: Annotated[
        int | None, flag("the longest prompt plus reply; -1 is the longest that fits", "--context-length")
    ] = None
    seed: Annotated[int | None, flag("makes requests that bring no seed repeatable; seeds dummy weights")] = (
        None
    )
    language_model_only: Annotated[bool, flag("serve text, and leave out the vision tower")] = False
    limit_mm_per_prompt: Annotated[
        dict[str, Any], flag('the most images in a request, as `{"image": N}`; 0 leaves out the tower')
    ] = {}
    mm_processor_kwargs: Annotated[
        dict[str, Any], flag("JSON with the `min_pixels` and `max_pixels` that Qwen's images are resized to")
    ] = {}

    def __post_init__(self) -> None:
        if unknown := self.limit_mm_per_prompt.keys() - MODALITIES:
            raise ValueError(f"--limit-mm-per-prompt has the unknown key {min(unknown)!r}: write `image`")
        if type(self.max_images) is not int or self.max_images < 0:
            raise ValueError("--limit-mm-per-prompt must give a whole number of images")

    @property
    def max_images(self) -> int:
        limit = 0 if self.language_model_only else self.limit_mm_per_prompt.get("image", MAX_IMAGES)
        return limit.get("count", MAX_IMAGES) if isinstance(limit, dict) else limit
