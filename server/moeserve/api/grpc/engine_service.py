"""vllm.grpc.engine.VllmEngine, which gateways such as smg route to."""

import asyncio
import contextlib
import hashlib
import io
import json
import time
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from grpc.aio import ServicerContext as Context
from smg_grpc_proto.generated import common_pb2, vllm_engine_pb2_grpc
from smg_grpc_proto.generated import vllm_engine_pb2 as pb

from moeserve import __version__
from moeserve.api.grpc import engine_messages
from moeserve.api.grpc.kv_events import stream_kv_events
from moeserve.api.grpc.requests import call_identity, given
from moeserve.config import Settings
from moeserve.frontend.events import Update
from moeserve.frontend.generation import Generation
from moeserve.frontend.service import Frontend

_TOKENIZER_FILES = (
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"),
    *("config.json", "generation_config.json", "chat_template.jinja", "chat_template.json"),
)
_CHUNK_BYTES = 2**16
_ADVERTISED_DEFAULTS = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")


@dataclass(eq=False)
class _Call:
    """Abort may come while the request is still being prepared."""

    generation: Generation | None = None
    aborted: bool = False


class EngineService(vllm_engine_pb2_grpc.VllmEngineServicer):
    def __init__(self, frontend: Frontend) -> None:
        self._frontend = frontend
        self._calls: dict[str, set[_Call]] = {}
        self._started_at = time.monotonic()
        self._tokenizer_zip: bytes | None = None

    async def Generate(self, request: Any, context: Context) -> None:
        identity = call_identity(context, request.request_id)
        translated = engine_messages.generation_request(request, identity, self._frontend.settings.limits)
        with (
            self._abortable(request.request_id) as call,
            await self._frontend.generate(translated) as generation,
        ):
            call.generation = generation
            if call.aborted:
                generation.close()
            unsent = {index: Update(index, [], []) for index in range(generation.choices)}
            if request.stream:
                await _stream(generation, unsent, context)
            else:
                unsent |= {whole.index: whole for whole in await generation.collect()}
        for whole in unsent.values():
            await context.write(engine_messages.complete(whole, generation))

    async def Abort(self, request: Any, context: Context) -> Any:
        for request_id in self._calls.keys() & request.request_ids:
            for call in self._calls[request_id]:
                call.aborted = True
                if call.generation:
                    call.generation.close()
        return pb.AbortResponse()

    async def HealthCheck(self, request: Any, context: Context) -> Any:
        ready = self._frontend.ready
        return pb.HealthCheckResponse(healthy=ready, message="Serving" if ready else "Not serving")

    async def FlushCache(self, request: Any, context: Context) -> Any:
        self._frontend.reset_prefix_cache()
        return common_pb2.FlushCacheResponse(success=True)

    async def GetModelInfo(self, request: Any, context: Context) -> Any:
        model = self._frontend.model
        tokenizer = model.tokenizer
        defaults = {name: model.defaults[name] for name in _ADVERTISED_DEFAULTS if name in model.defaults}
        return pb.GetModelInfoResponse(
            model_path=self._frontend.settings.model.model,
            served_model_name=self._frontend.model_names[0],
            tokenizer_path=str(model.folder.absolute()),
            is_generation=True,
            supports_vision=model.image_format is not None,
            max_context_length=model.max_model_len,
            max_req_input_len=model.max_model_len - 1,
            vocab_size=model.vocab_size,
            model_type=model.config.get("model_type"),
            architectures=model.config.get("architectures"),
            eos_token_ids=model.eos_token_ids,
            pad_token_id=tokenizer.token_id(tokenizer.pad_token or ""),
            bos_token_id=tokenizer.token_id(tokenizer.bos_token or ""),
            default_sampling_params_json=json.dumps(defaults) if defaults else "",
        )

    async def GetServerInfo(self, request: Any, context: Context) -> Any:
        ranks, nixl = self._frontend.ranks(), self._frontend.settings.kv.nixl
        return pb.GetServerInfoResponse(
            server_type="vllm-grpc",
            active_requests=sum(load.running + load.waiting for load in self._frontend.loads()),
            uptime_seconds=time.monotonic() - self._started_at,
            data_parallel_size=1,  # the frontend balances its own ranks
            kv_connector=nixl.kv_connector if nixl else "",
            kv_role=nixl.kv_role if nixl else "",
            block_size=ranks[0].page_size if ranks else 0,
            max_num_seqs=sum(rank.max_num_seqs for rank in ranks),
            constrained_decoding_start="after_reasoning",
            **_media_labels(self._frontend.settings) if ranks and ranks[0].image_format else {},
        )

    async def GetLoads(self, request: Any, context: Context) -> Any:
        loads = [
            pb.SchedulerLoad(
                dp_rank=rank.rank,
                num_running_reqs=load.running,
                num_waiting_reqs=load.waiting,
                num_total_reqs=load.running + load.waiting,
                num_used_tokens=round(load.cache_usage * rank.num_pages * rank.page_size),
                max_total_num_tokens=rank.num_pages * rank.page_size,
                token_usage=load.cache_usage,
                max_running_requests=rank.max_num_seqs,
            )
            for rank, load in zip(self._frontend.ranks(), self._frontend.loads(), strict=False)
            if given(request, "dp_rank", rank.rank) == rank.rank
        ]
        now = datetime.now(UTC).isoformat()
        return pb.GetLoadsResponse(timestamp=now, version=__version__, dp_rank_count=len(loads), loads=loads)

    async def GetTokenizer(self, request: Any, context: Context) -> None:
        if self._tokenizer_zip is None:
            self._tokenizer_zip = await asyncio.to_thread(_zip_tokenizer, self._frontend.model.folder)
        data = self._tokenizer_zip
        for start in range(0, len(data), _CHUNK_BYTES):
            digest = hashlib.sha256(data).hexdigest() if start + _CHUNK_BYTES >= len(data) else ""
            await context.write(
                common_pb2.GetTokenizerChunk(data=data[start : start + _CHUNK_BYTES], sha256=digest)
            )

    async def SubscribeKvEvents(self, request: Any, context: Context) -> None:
        if self._frontend.kv_events is None:
            raise NotImplementedError  # which tells a gateway not to ask again
        await stream_kv_events(self._frontend.kv_events, request.start_sequence_number, context)

    @contextlib.contextmanager
    def _abortable(self, request_id: str) -> Iterator[_Call]:
        call = _Call()
        self._calls.setdefault(request_id, set()).add(call)
        try:
            yield call
        finally:
            self._calls[request_id].remove(call)
            if not self._calls[request_id]:
                del self._calls[request_id]


async def _stream(generation: Generation, unsent: dict[int, Update], context: Context) -> None:
    """Logprobs go in the chunks alone, so that a long reply holds only its token ids."""
    async for updates in generation:
        for update in updates:
            await context.write(engine_messages.chunk(update, generation.usage))
            whole = unsent[update.index]
            whole.extend(update)
            if whole.finish:
                await context.write(engine_messages.complete(unsent.pop(update.index), generation))


def _media_labels(settings: Settings) -> dict[str, str]:
    """These tell a gateway to pass on images' URLs, instead of preprocessing them."""
    return {
        "mm_processor": "inprocess",
        "mm_media_ref_schemes": "http,https,data" + ",file" * any(settings.media.allowed_local_media_path),
        "mm_item_limits": f"image={settings.model.max_images},video=0",
    }


def _zip_tokenizer(folder: Path) -> bytes:
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        for name in _TOKENIZER_FILES:
            if (folder / name).is_file():
                archive.writestr(zipfile.ZipInfo(name), (folder / name).read_bytes(), zipfile.ZIP_DEFLATED)
    return buffer.getvalue()
