"""From a checked request to what the ranks need: token ids and complete sampling parameters."""

import msgspec

from moeserve.config.api import Limits
from moeserve.frontend.chat.chat_format import ReplyFormat
from moeserve.frontend.chat.conversation import Chat
from moeserve.frontend.errors import ContextOverflow, InvalidRequest
from moeserve.frontend.images.placing import PromptImages
from moeserve.frontend.input.encoding import Encoder
from moeserve.frontend.input.shared_prefix import shared_prefix
from moeserve.frontend.input.validation import check_limit, check_prompt_logprobs, check_token_ids
from moeserve.frontend.request import GenerationRequest, Sampling
from moeserve.frontend.served_model import ServedModel
from moeserve.ipc.images import Image
from moeserve.ipc.protocol import SamplingParams

_GREEDY_BELOW = 1e-5  # smaller temperatures overflow the logits, and a smaller top_p keeps one token
_MAX_BIAS = 100.0
_CHEAP_CHARS = 2**16  # a text this short is always tokenised, and its refusal gives the count
_PASSED_ON = ("min_p", "presence_penalty", "frequency_penalty", "repetition_penalty")


class PreparedPrompt(msgspec.Struct):
    token_ids: list[int]
    echo: str | None
    params: SamplingParams  # each choice adds its seed
    reply_format: ReplyFormat
    shared_prefix: int = 0
    images: list[Image] = []


def prepare(
    request: GenerationRequest,
    model: ServedModel,
    limits: Limits,
    encoder: Encoder,
    images: PromptImages | None = None,
) -> list[PreparedPrompt]:
    """`images` are the chat's or the prompt's. They come back placed, but still without pixels."""
    sampling = _with_defaults(request.sampling, model)
    prompts, placed = request.prompts, list[Image]()
    if request.chat:
        chat = msgspec.structs.replace(request.chat, constraint=request.constraint)
        text = model.chat_format.render(chat)
        prompts = [text]
    if images:
        token_ids, placed = _fit_with_images(prompts[0], images, request, model, limits, encoder)
        prompts = [token_ids]
    encoded = [_fit_to_context(prompt, request, model, limits, encoder) for prompt in prompts]
    check_prompt_logprobs(request, encoded, limits)
    budget = None if sampling.thinking_token_budget == -1 else sampling.thinking_token_budget
    prepared = []
    for prompt, token_ids in zip(prompts, encoded, strict=True):
        encoder.stop_if_abandoned()
        reply_format = model.chat_format.reply_format(request.chat, token_ids, request.constraint, budget)
        # Each sequence carries its own copy of the grammar to a rank.
        grammar_bytes = len(reply_format.grammar or "") * request.choices
        check_limit(
            "n", grammar_bytes, limits, "max_total_grammar_bytes", "bytes of grammar over all choices"
        )
        params = _sampling_params(
            request, sampling, model, model.max_model_len - len(token_ids), reply_format
        )
        prepared.append(
            PreparedPrompt(
                token_ids, _echo(prompt, token_ids, request, model), params, reply_format, images=placed
            )
        )
    if request.chat and model.takes_snapshots:
        prepared[0].shared_prefix = min(shared_prefix(chat, text, request.cache_salt, model), len(encoded[0]))
    return prepared


def tokenize(
    prompt: str | Chat,
    add_special_tokens: bool | None,
    model: ServedModel,
    limits: Limits,
    encoder: Encoder,
    images: PromptImages | None = None,
) -> list[int]:
    """The tokens that `prepare` would make, whether or not they fit the context."""
    is_chat = isinstance(prompt, Chat)
    text = model.chat_format.render(prompt) if isinstance(prompt, Chat) else prompt
    check_limit(_prompt_field(is_chat), len(text), limits, "max_tokenize_chars", "characters")
    if images:
        check_limit("messages", images.tokens, limits, "max_tokenize_chars", "tokens of images")
        return images.place(text, encoder, bool(add_special_tokens))[0]
    return _encode(text, add_special_tokens, is_chat, encoder)


def _prompt_field(is_chat: bool) -> str:
    return "messages" if is_chat else "prompt"


def _encode(text: str, add_special_tokens: bool | None, is_chat: bool, encoder: Encoder) -> list[int]:
    return encoder.encode(text, not is_chat if add_special_tokens is None else add_special_tokens)


def _fit_to_context(
    prompt: str | list[int], request: GenerationRequest, model: ServedModel, limits: Limits, encoder: Encoder
) -> list[int]:
    is_chat = request.chat is not None
    field = _prompt_field(is_chat)
    reply = None if request.cut_at_context_end else request.sampling.max_tokens
    room = model.max_model_len - (reply or 1)
    keep = max(room, 1) if request.truncate_prompt_tokens == -1 else request.truncate_prompt_tokens
    if isinstance(prompt, str):
        # A run of one character makes very long tokens, so a context's worth of them could be any size.
        longest = max(model.max_model_len * limits.max_chars_per_token, _CHEAP_CHARS)
        end, most = None, model.max_model_len - 1
        if keep is not None or len(prompt) <= longest:
            end = encoder.overflowing_end(prompt[-longest:], min(keep or most, most))
        if end is None and len(prompt) > longest:
            raise _too_long(f"more than {longest:,} characters (--max-chars-per-token)", reply, model, field)
        if end is not None and (keep is None or keep > room):
            raise _too_long("at least as many", reply, model, field)
        token_ids = _encode(end or prompt, request.add_special_tokens, is_chat, encoder)
    else:
        token_ids = prompt
    if keep is not None:
        token_ids = token_ids[-keep:]
    if not token_ids:
        raise InvalidRequest(f"{field} must hold at least one token.", field)
    if len(token_ids) > room:
        raise _too_long(len(token_ids), reply, model, field)
    check_token_ids(token_ids, model.vocab_size, field)
    return token_ids


def _fit_with_images(
    prompt: str | list[int],
    images: PromptImages,
    request: GenerationRequest,
    model: ServedModel,
    limits: Limits,
    encoder: Encoder,
) -> tuple[list[int], list[Image]]:
    reply = None if request.cut_at_context_end else request.sampling.max_tokens
    longest = max(model.max_model_len * limits.max_chars_per_token, _CHEAP_CHARS)
    most = model.max_model_len
    too_long = images.tokens > most or len(prompt) > longest
    if too_long or (isinstance(prompt, str) and encoder.overflowing_end(prompt, most)):
        raise _too_long("at least as many", reply, model, _prompt_field(request.chat is not None))
    if isinstance(prompt, list):
        token_ids, placed = images.expand(prompt)
    else:
        token_ids, placed = images.place(prompt, encoder, bool(request.add_special_tokens))
    keep = most - (reply or 1) if request.truncate_prompt_tokens == -1 else request.truncate_prompt_tokens
    if keep is not None and len(token_ids) > keep:
        raise InvalidRequest(
            "truncate_prompt_tokens cannot cut a prompt with images.", "truncate_prompt_tokens"
        )
    return token_ids, placed


def _too_long(size: int | str, reply: int | None, model: ServedModel, field: str) -> ContextOverflow:
    # Gateways recognise this error by its opening words.
    return ContextOverflow(
        f"This model's maximum context length is {model.max_model_len} tokens, but the request has "
        f"{size} in its {field} and needs {reply or 1} for the reply. "
        f"Shorten the {field} or lower max_tokens.",
        field,
        model.max_model_len,
        size if isinstance(size, int) else None,
    )


def _echo(
    prompt: str | list[int], token_ids: list[int], request: GenerationRequest, model: ServedModel
) -> str | None:
    if not request.echo:
        return None
    if isinstance(prompt, str) and request.truncate_prompt_tokens is None:
        return prompt
    return model.tokenizer.decode(token_ids)


def _with_defaults(sampling: Sampling, model: ServedModel) -> Sampling:
    unset = {name: value for name, value in model.defaults.items() if getattr(sampling, name) is None}
    return msgspec.structs.replace(sampling, **unset)


def _sampling_params(
    request: GenerationRequest, sampling: Sampling, model: ServedModel, room: int, reply_format: ReplyFormat
) -> SamplingParams:
    max_tokens = room if sampling.max_tokens is None else min(sampling.max_tokens, room)
    constrained = reply_format.is_constrained
    if sampling.min_tokens > max_tokens:
        raise InvalidRequest(f"min_tokens must be at most max_tokens, which is {max_tokens}.", "min_tokens")
    if sampling.min_tokens and constrained:
        raise InvalidRequest("min_tokens cannot be combined with structured output.", "min_tokens")
    temperature = 1.0 if sampling.temperature is None else sampling.temperature
    top_p = 1.0 if sampling.top_p is None else sampling.top_p
    top_k = sampling.top_k or 0
    greedy = min(temperature, top_p) < _GREEDY_BELOW
    # A finished grammar leaves nothing to say but the end token.
    eos = () if sampling.ignore_eos and not constrained else model.eos_token_ids
    return SamplingParams(
        max_tokens=max_tokens,
        temperature=0.0 if greedy else temperature,
        top_p=1.0 if greedy else top_p,
        top_k=top_k if not greedy and 0 < top_k < model.vocab_size else 0,
        logit_bias={
            token: max(-_MAX_BIAS, min(bias, _MAX_BIAS)) for token, bias in sampling.logit_bias.items()
        },
        min_tokens=sampling.min_tokens,
        stop_token_ids=tuple(dict.fromkeys((*eos, *sampling.stop_token_ids))),
        logprobs=request.logprobs,
        prompt_logprobs=request.prompt_logprobs,
        grammar=reply_format.grammar,
        thinking=None if request.grammar_from_first_token else reply_format.thinking,
        **{name: value for name in _PASSED_ON if (value := getattr(sampling, name)) is not None},
    )
