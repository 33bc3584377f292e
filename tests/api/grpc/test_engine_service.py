import hashlib
import io
import json
import zipfile

from smg_grpc_proto.generated import common_pb2
from smg_grpc_proto.generated import vllm_engine_pb2 as pb

from moeserve.ipc.protocol import RankLoad
from tests.images.test_apis import FORMAT, TALL, WIDE, assert_saw, data_url
from tests.support.scripted_api import EOS, MAX_MODEL_LEN, encode, until

HELLO = [*encode("Hello."), EOS]


def request(text="Hi", stream=False, **params):
    return pb.GenerateRequest(
        request_id="r", tokenized={"input_ids": encode(text)}, stream=stream, sampling_params=params
    )


async def test_chunks_are_increments_and_each_index_completes(server):
    messages = [
        m async for m in server.vllm.Generate(request(stream=True, n=2, logprobs=1, prompt_logprobs=1))
    ]
    for index in range(2):
        chunks = [m.chunk for m in messages if m.HasField("chunk") and m.chunk.index == index]
        (complete,) = [m.complete for m in messages if m.HasField("complete") and m.complete.index == index]
        assert [token for chunk in chunks for token in chunk.token_ids] == complete.output_ids == HELLO
        assert [token for chunk in chunks for token in chunk.output_logprobs.token_ids] == HELLO
        assert sum(chunk.completion_tokens for chunk in chunks) == complete.completion_tokens == len(HELLO)
        assert [row.HasField("value") for row in chunks[0].input_logprobs.token_logprobs] == [False, True]
        assert (complete.finish_reason, complete.prompt_tokens) == ("stop", 2)


async def test_zeros_mean_off_and_stop_strings_are_ours_to_find(start):
    server = await start(generation_config={"temperature": 0.3, "top_k": 5})
    (message,) = [m async for m in server.vllm.Generate(request(stop=["ll"], logprobs=2))]
    assert (message.complete.output_ids, message.complete.matched_stop_str) == (HELLO[:4], "ll")
    assert [len(top.values) for top in message.complete.output_logprobs.top_logprobs] == [2] * 4
    sent = server.engine.submitted[0].sampling
    assert (sent.temperature, sent.top_p, sent.top_k, sent.repetition_penalty) == (1, 1, 0, 1)
    assert sent.max_tokens == MAX_MODEL_LEN - 2
    info = await server.vllm.GetModelInfo(pb.GetModelInfoRequest())
    assert json.loads(info.default_sampling_params_json) == {"temperature": 0.3, "top_k": 5}


async def test_a_grammar_waits_for_an_open_thought_unless_the_gateway_says_not_to(server):
    for at_once in (False, True):
        await server.vllm.Generate(
            request("<think>", json_object=True, grammar_from_first_token=at_once)
        ).read()
        sent = server.engine.submitted[-1].sampling
        assert sent.grammar and (sent.thinking is None) == at_once


async def test_abort_frees_the_request_and_ends_its_stream(server):
    server.engine.moving.clear()
    calls = [server.vllm.Generate(request(stream=stream, n=2)) for stream in (False, True)]
    await until(lambda: len(server.engine.running) == 4)
    await server.vllm.Abort(pb.AbortRequest(request_ids=["unknown"]))
    assert len(server.engine.running) == 4
    await server.vllm.Abort(pb.AbortRequest(request_ids=["r"]))
    for call in calls:
        assert [message.complete.finish_reason async for message in call] == ["abort", "abort"]
    assert not server.engine.running


async def test_what_a_gateway_asks_at_registration(server):
    server.engine.loads = [RankLoad(running=2, waiting=3, cache_usage=0.25)]
    assert (await server.vllm.HealthCheck(pb.HealthCheckRequest())).healthy
    assert (await server.vllm.GetServerInfo(pb.GetServerInfoRequest())).active_requests == 5
    (load,) = (await server.vllm.GetLoads(pb.GetLoadsRequest())).loads
    assert (load.num_waiting_reqs, load.token_usage, load.num_used_tokens) == (3, 0.25, 4096)
    assert (
        await server.vllm.FlushCache(common_pb2.FlushCacheRequest())
    ).success and server.engine.cache_resets == 1

    chunks = [chunk async for chunk in server.vllm.GetTokenizer(common_pb2.GetTokenizerRequest())]
    data = b"".join(chunk.data for chunk in chunks)
    assert chunks[-1].sha256 == hashlib.sha256(data).hexdigest()
    on_disk = (server.frontend.model.folder / "tokenizer.json").read_bytes()
    assert zipfile.ZipFile(io.BytesIO(data)).read("tokenizer.json") == on_disk


async def test_each_placeholder_grows_into_its_image(start, refused):
    def asking(text, *urls, modality=common_pb2.IMAGE):
        message = request(text)
        message.media_refs.items.extend(pb.MediaRef(modality=modality, url=url) for url in urls)
        return message

    blind, seeing, wide = await start(), await start(image_format=FORMAT), data_url(WIDE)
    await seeing.vllm.Generate(asking("a[#]b[#]", wide, data_url(TALL))).read()
    assert seeing.engine.submitted[0].text == "a[###]b[##]"
    assert_saw(seeing.engine.submitted[0], WIDE, TALL)
    for server, message, words in (
        (seeing, asking("##", wide), "has 1 images, but the prompt has 2"),
        (seeing, asking("#", wide, modality=common_pb2.VIDEO), "video"),
        (seeing, asking("#", "file:///cat.png"), "--allowed-local-media-path"),
        (blind, asking("#", wide), "reads only text"),
    ):
        await refused(server.vllm.Generate(message), "INVALID_ARGUMENT", words)
    for server, sees in (blind, False), (seeing, True):
        assert (await server.vllm.GetModelInfo(pb.GetModelInfoRequest())).supports_vision == sees
        info = await server.vllm.GetServerInfo(pb.GetServerInfoRequest())
        assert bool(info.mm_processor) == (info.mm_media_ref_schemes == "http,https,data") == sees


async def test_what_is_not_built_is_refused(server, refused):
    await refused(server.vllm.Embed(pb.EmbedRequest()), "UNIMPLEMENTED")
    await refused(server.vllm.SubscribeKvEvents(common_pb2.SubscribeKvEventsRequest()), "UNIMPLEMENTED")
    await refused(
        server.vllm.Generate(pb.GenerateRequest(text="a", mm_inputs={})), "INVALID_ARGUMENT", "mm_inputs"
    )
