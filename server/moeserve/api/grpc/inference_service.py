"""moeserve.v1.Inference."""

import asyncio
from collections.abc import Sequence
from functools import partial

from grpc.aio import ServicerContext as Context

from moeserve import __version__
from moeserve.api.grpc.requests import call_identity, chat_of, generation_request, given, token_ids
from moeserve.frontend.chat import conversation
from moeserve.frontend.errors import InvalidRequest
from moeserve.frontend.events import Candidate, Finish, ScoredToken, Update
from moeserve.frontend.generation import Generation
from moeserve.frontend.service import Frontend
from moeserve.v1 import inference_pb2 as pb
from moeserve.v1 import inference_pb2_grpc

_REASONS = {
    "stop": pb.FINISH_REASON_STOP,
    "length": pb.FINISH_REASON_LENGTH,
    "tool_calls": pb.FINISH_REASON_TOOL_CALLS,
}


class InferenceService(inference_pb2_grpc.InferenceServicer):
    def __init__(self, frontend: Frontend) -> None:
        self._frontend = frontend
        self._limits = frontend.settings.limits
        self._model_name = frontend.model_names[0]

    async def Generate(self, request: pb.GenerateRequest, context: Context) -> pb.GenerateResponse:
        with await self._start(request, context) as generation:
            response = await self._frontend.whole_reply(generation, partial(_whole_response, request))
        response.id, response.model = generation.request.request_id, self._model_name
        _fill_totals(response, generation)
        return response

    async def GenerateStream(self, request: pb.GenerateRequest, context: Context) -> None:
        with await self._start(request, context) as generation:
            request_id, model = generation.request.request_id, self._model_name
            first = True
            async for updates in generation:
                for update in _merged(updates):
                    response = pb.GenerateStreamResponse()
                    if first:
                        response.id, response.model = request_id, model
                        response.prompt_logprobs.extend(_prompt_logprobs(update))
                    first = False
                    _fill_delta(response.delta, update.deltas)
                    _fill_choice(response.delta, update, request)
                    await context.write(response)
        last = pb.GenerateStreamResponse(id=request_id, model=model)
        _fill_totals(last, generation)
        await context.write(last)

    async def Tokenize(self, request: pb.TokenizeRequest, context: Context) -> pb.TokenizeResponse:
        self._frontend.check_model_name(request.model)
        prompt: str | conversation.Chat = request.prompt
        if request.HasField("chat"):
            prompt = await asyncio.to_thread(chat_of, request.chat, self._limits)
        elif not request.HasField("prompt"):
            raise InvalidRequest("must be one of prompt and chat", "input")
        ids = await self._frontend.tokenize(prompt, given(request, "add_special_tokens"))
        return pb.TokenizeResponse(token_ids=ids, max_model_len=self._frontend.model.max_model_len)

    async def Detokenize(self, request: pb.DetokenizeRequest, context: Context) -> pb.DetokenizeResponse:
        self._frontend.check_model_name(request.model)
        ids = token_ids(request.token_ids, "token_ids", self._limits)
        return pb.DetokenizeResponse(text=await self._frontend.detokenize(ids))

    async def GetModelInfo(
        self, request: pb.GetModelInfoRequest, context: Context
    ) -> pb.GetModelInfoResponse:
        model = self._frontend.model
        return pb.GetModelInfoResponse(
            names=self._frontend.model_names,
            root=self._frontend.settings.model.model,
            max_model_len=model.max_model_len,
            vocab_size=model.vocab_size,
            eos_token_ids=model.eos_token_ids,
            server_version=__version__,
        )

    async def _start(self, request: pb.GenerateRequest, context: Context) -> Generation:
        identity = call_identity(context)
        context.set_trailing_metadata([("x-request-id", identity["request_id"])])
        if request.HasField("chat"):  # a long history takes a while to copy
            translated = await asyncio.to_thread(generation_request, request, identity, self._limits)
        else:
            translated = generation_request(request, identity, self._limits)
        return await self._frontend.generate(translated)


def _whole_response(request: pb.GenerateRequest, replies: list[Update]) -> pb.GenerateResponse:
    response = pb.GenerateResponse(prompt_logprobs=_prompt_logprobs(replies[0]))
    for update in replies:
        reply = conversation.join_deltas(update.deltas)
        choice = response.choices.add(text=reply.text, reasoning=reply.reasoning)
        for call in reply.tool_calls:
            choice.tool_calls.add(id=call.id, name=call.name, arguments_json=call.arguments)
        _fill_choice(choice, update, request)
    return response


def _prompt_logprobs(update: Update) -> list[pb.TokenLogprobs]:
    return _logprobs(update.prompt.logprobs if update.prompt else None)


def _merged(updates: list[Update]) -> list[Update]:
    """One for each choice: a stream that has fallen behind catches up with fewer messages."""
    by_index: dict[int, Update] = {}
    for update in updates:
        if by_index.setdefault(update.index, update) is not update:
            by_index[update.index].extend(update)
    return list(by_index.values())


def _fill_delta(message: pb.ChoiceDelta, deltas: list[conversation.Delta]) -> None:
    message.SetInParent()
    for delta in deltas:
        if isinstance(delta, conversation.TextDelta):
            message.text += delta.text
        elif isinstance(delta, conversation.ReasoningDelta):
            message.reasoning += delta.text
        elif isinstance(delta, conversation.CallStart):
            message.tool_calls.add(index=delta.index, id=delta.id, name=delta.name)
        else:
            message.tool_calls.add(index=delta.index, arguments_json=delta.text)


def _fill_choice(choice: pb.Choice | pb.ChoiceDelta, update: Update, request: pb.GenerateRequest) -> None:
    choice.index = update.index
    if choice.reasoning and not given(request.chat, "include_reasoning", True):
        choice.reasoning = ""
    if request.return_token_ids:
        choice.token_ids.extend(update.token_ids)
    if update.logprobs:
        choice.logprobs.extend(_logprobs(update.logprobs))
    if update.finish:
        choice.finish.CopyFrom(_finish(update.finish))


def _finish(finish: Finish) -> pb.Finish:
    if isinstance(finish.matched, str):
        return pb.Finish(reason=_REASONS[finish.reason], stop_string=finish.matched)
    return pb.Finish(reason=_REASONS[finish.reason], stop_token_id=finish.matched)


def _logprobs(tokens: Sequence[ScoredToken] | None) -> list[pb.TokenLogprobs]:
    def logprob(token: Candidate) -> pb.Logprob:
        return pb.Logprob(token_id=token.token_id, token=token.utf8, logprob=token.logprob)

    return [pb.TokenLogprobs(chosen=logprob(token), top=map(logprob, token.top)) for token in tokens or ()]


def _fill_totals(response: pb.GenerateResponse | pb.GenerateStreamResponse, generation: Generation) -> None:
    usage, timings = generation.usage, generation.timings
    response.usage.prompt_tokens = usage.prompt_tokens
    response.usage.completion_tokens = usage.completion_tokens
    response.usage.cached_tokens = usage.cached_tokens
    response.usage.reasoning_tokens = usage.reasoning_tokens
    response.timings.queue_time_ms = 1000 * timings.queue
    response.timings.time_to_first_token_ms = 1000 * timings.first_token
    response.timings.total_time_ms = 1000 * timings.total
