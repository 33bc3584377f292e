"""The generation messages of vllm.grpc.engine.VllmEngine, which carry token ids and no text."""

from typing import Any

import msgspec
from smg_grpc_proto.generated import common_pb2
from smg_grpc_proto.generated import vllm_engine_pb2 as pb

from moeserve.api.grpc.requests import constraint_of, given, token_controls, token_ids
from moeserve.config.api import Limits
from moeserve.frontend.chat.conversation import ImageSource
from moeserve.frontend.errors import InvalidRequest
from moeserve.frontend.events import Prompt, ScoredToken, Update, Usage
from moeserve.frontend.generation import Generation
from moeserve.frontend.request import GenerationRequest, Sampling

_MAX_PARAMS_CHARS = 2**16
_NO_TENSORS = "send images as media_refs (smg's --mm-processing worker), not as preprocessed tensors"
_NOT_BUILT = {
    "mm_inputs": _NO_TENSORS,
    "extra_mm_inputs": _NO_TENSORS,
    "kv_transfer_params": "Mooncake is not supported: use NixlConnector and kv_transfer_params_json",
}


def generation_request(request: Any, identity: dict[str, Any], limits: Limits) -> GenerationRequest:
    """The gateway has applied the checkpoint's defaults, so nothing is left to them."""
    for field, _ in request.ListFields():
        if field.name in _NOT_BUILT:
            raise InvalidRequest(_NOT_BUILT[field.name], field.name)
    params, ids = request.sampling_params, token_ids(request.tokenized.input_ids, "input_ids", limits)
    return GenerationRequest(
        **identity,
        prompts=[request.text if request.HasField("text") else ids],
        images=_images(request),
        truncate_prompt_tokens=given(params, "truncate_prompt_tokens"),
        n=params.n or 1,
        sampling=Sampling(
            max_tokens=given(params, "max_tokens"),
            temperature=given(params, "temperature", 1.0),
            top_p=params.top_p or 1.0,
            top_k=params.top_k,
            min_p=params.min_p,
            presence_penalty=params.presence_penalty,
            frequency_penalty=params.frequency_penalty,
            repetition_penalty=params.repetition_penalty or 1.0,
            seed=given(params, "seed"),
            **token_controls(params, limits),
        ),
        constraint=constraint_of(params, "constraint", "sampling_params"),
        grammar_from_first_token=params.grammar_from_first_token,
        logprobs=given(params, "logprobs"),
        prompt_logprobs=given(params, "prompt_logprobs"),
        detokenize=False,
        skip_special_tokens=params.skip_special_tokens,
        include_stop_str_in_output=params.include_stop_str_in_output,
        kv_transfer_params=_kv_transfer_params(request.kv_transfer_params_json),
    )


def _images(request: Any) -> list[ImageSource]:
    items = request.media_refs.items
    if items and request.HasField("text"):
        raise InvalidRequest("needs a `tokenized` prompt", "media_refs")
    if any(item.modality not in (common_pb2.IMAGE, common_pb2.MODALITY_UNSPECIFIED) for item in items):
        raise InvalidRequest("may hold only images, not video or audio", "media_refs")
    return [ImageSource(index, item.url, field="media_refs") for index, item in enumerate(items)]


def _kv_transfer_params(text: str) -> dict[str, Any] | None:
    try:
        if len(text) <= _MAX_PARAMS_CHARS:
            return msgspec.json.decode(text or "null", type=dict[str, Any] | None)
    except (msgspec.DecodeError, RecursionError):
        pass
    raise InvalidRequest(
        f"must be a JSON object of at most {_MAX_PARAMS_CHARS:,} characters", "kv_transfer_params_json"
    )


def chunk(update: Update, usage: Usage) -> Any:
    fields = _common_fields(update, usage)
    return pb.GenerateResponse(chunk=pb.GenerateStreamChunk(token_ids=update.token_ids, **fields))


def complete(whole: Update, generation: Generation) -> Any:
    """A choice with no finish was aborted."""
    matched = whole.finish.matched if whole.finish else None
    handover = generation.kv_transfer_params
    message = pb.GenerateComplete(
        output_ids=whole.token_ids,
        finish_reason=whole.finish.reason if whole.finish else "abort",
        **{"matched_stop_str" if isinstance(matched, str) else "matched_token_id": matched},
        kv_transfer_params_json=msgspec.json.encode(handover).decode() if handover else None,
        **_common_fields(whole, generation.usage),
    )
    return pb.GenerateResponse(complete=message)


def _common_fields(update: Update, usage: Usage) -> dict[str, Any]:
    return {
        "index": update.index,
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": len(update.token_ids),
        "cached_tokens": usage.cached_tokens,
        "output_logprobs": _output_logprobs(update.logprobs) if update.logprobs else None,
        "input_logprobs": _input_logprobs(update.prompt) if update.prompt else None,
    }


def _top(token: ScoredToken) -> Any:
    return pb.TopLogProbs(values=[c.logprob for c in token.top], token_ids=[c.token_id for c in token.top])


def _output_logprobs(tokens: list[ScoredToken]) -> Any:
    return pb.OutputLogProbs(
        token_logprobs=[token.logprob for token in tokens],
        token_ids=[token.token_id for token in tokens],
        top_logprobs=map(_top, tokens),
    )


def _input_logprobs(prompt: Prompt) -> Any:
    if prompt.logprobs is None:
        return None
    return pb.InputLogProbs(
        token_logprobs=[{}, *({"value": token.logprob} for token in prompt.logprobs)],
        token_ids=prompt.token_ids,
        top_logprobs=[{}, *map(_top, prompt.logprobs)],
    )
