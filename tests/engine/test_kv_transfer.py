"""Real models' caches, copied to the host and pulled with NIXL, against one plain engine in float32."""

import json
from contextlib import closing

import msgspec
import pytest
import torch
import zmq

from moeserve.cli.flags import parse_settings
from moeserve.engine.kv_transfer.copier import RankCopier, check_host_budget
from moeserve.engine.kv_transfer.regions import Mismatch, match, regions_of
from moeserve.engine.kv_transfer.side_channel import ZmqSideChannel
from moeserve.engine.runner.state import Pools
from moeserve.errors import StartupError
from moeserve.layers.caches import PagedPool, SlotPool
from moeserve.scheduler.handover import Answer, Denied, Release, Released
from moeserve.scheduler.plan import Capacity
from tests.support.checkpoints import write_checkpoint
from tests.support.deepseek import NGRAM_DRAFTS, write_v4, write_v32
from tests.support.fake_transfers import Network, lend
from tests.support.offline import Offline
from tests.support.qwen import HEAD_DRAFTS, write_hybrid
from tests.support.runners import EXACT, greedy, random_prompt, runner_for, values

NIXL = '--kv-transfer-config={"kv_connector":"NixlConnector"}'
# How to write each family's checkpoint, and its drafts. Those with a head run on dummy weights.
FAMILIES = {
    "qwen3": (write_checkpoint, NGRAM_DRAFTS),
    "qwen3.5": (
        lambda folder: write_hybrid(folder, "qwen3_5_moe_text", mtp_num_hidden_layers=1),
        HEAD_DRAFTS,
    ),
    "v3.2": (lambda folder: write_v32(folder, num_nextn_predict_layers=1), HEAD_DRAFTS),
    "v4": (write_v4, NGRAM_DRAFTS),
}
SAMPLING = greedy(6, logprobs=0)


@pytest.fixture(
    scope="module",
    params=[
        pytest.param(
            (family, drafts), id=family + "-drafts" * drafts, marks=[] if drafts else pytest.mark.slow
        )
        for family in FAMILIES
        for drafts in (False, True)
    ],
)
def model(request, tmp_path_factory, device):
    """Two runners, a prompt of several pages, and the plain reply to it."""
    (family, drafts), folder = request.param, tmp_path_factory.mktemp("model")
    write, method = FAMILIES[family]
    write(folder)
    flags = f"{EXACT} --max-model-len 512" + " --load-format dummy" * (drafts and method == HEAD_DRAFTS)
    flags += " --block-size 16" * (family != "v4") + " --enforce-eager"
    runners = [runner_for(folder, flags, device, drafts=method if drafts else None) for _ in range(2)]
    prompt = random_prompt(140 if family == "v4" else 70)
    return folder, runners, prompt, Offline(runners[0], prefix_caching=False).generate([prompt], SAMPLING)[0]


def spoil(runner):
    for stack in (*runner.pools.pages, *runner.pools.snapshots):
        stack.rows.fill_(255)  # NaN in every type


def copier_for(runner, folder, *flags):
    return closing(RankCopier(parse_settings([str(folder), *flags]), runner, folder))


def assert_same(reply, plain, prompt, runner):
    assert reply.cached_tokens >= max(len(prompt) - 2 * runner.capacity.page_size, 1)
    assert reply.token_ids == plain.token_ids
    assert (values(reply.logprobs) - values(plain.logprobs)).abs().max() < 1e-4


def test_a_reply_after_a_host_hit_is_the_plain_one(model):
    folder, (runner, _), prompt, plain = model
    with copier_for(runner, folder, "--kv-offloading-size=0.2") as copier:
        copier.host = type(copier.host)(copier.host.num_pages, copier.host.num_snapshots)  # loads are free
        engine = Offline(runner, copier=copier, num_pages=16)
        engine.generate([prompt], SAMPLING)
        engine.loop.step()
        engine.finish()
        for pool in (engine.scheduler.cache.pages, engine.scheduler.cache.snapshots):
            pool.forget_all()
        spoil(runner)
        [reply] = engine.generate([prompt], SAMPLING)
    assert_same(reply, plain, prompt, runner)
    assert sum(stats.host_hits for stats in engine.stats) == reply.cached_tokens


def test_a_reply_after_a_handover_is_the_plain_one(model):
    pytest.importorskip("nixl_cu13")
    folder, runners, prompt, plain = model
    network = Network()
    with copier_for(runners[0], folder, NIXL) as first, copier_for(runners[1], folder, NIXL) as second:
        prefill, decode = (network.join(*pair) for pair in zip(runners, (first, second), strict=True))
        spoil(runners[1])
        decode.generate([[5]], greedy(1))
        [reply] = decode.generate([prompt], SAMPLING, ticket=lend(prefill, prompt))
    assert_same(reply, plain, prompt, runners[1])


def gqa_pools(heads, state=8):
    declared = [PagedPool(f"{i}.kv", (2, len(heads), 4, 8), torch.float32, kv_heads=heads) for i in range(2)]
    declared.append(SlotPool("state", (state,), torch.float32))
    return regions_of(Pools(declared, Capacity(4, 3, 1, 12, 12, True, 1), torch.device("cpu")))


def test_each_kv_head_is_read_from_the_rank_that_has_it():
    ranks = [gqa_pools(range(0, 2)), gqa_pools(range(2, 4))]
    spans = match(gqa_pools(range(4)), ranks, nearest=1)
    assert [(span.theirs.name, span.size) for span in spans[0]] == [
        (f"{layer}.kv[{half}, 0]", 2 * 4 * 8 * 4) for layer in range(2) for half in range(2)
    ]
    assert [span.theirs.name for span in spans[1]][-2:] == ["1.kv[1, 2]", "state"]
    assert len(match(ranks[0], ranks, nearest=0)[0]) == 3  # one for each pool


def test_a_state_that_is_sharded_differently_is_refused_by_name():
    with pytest.raises(Mismatch, match=r"state is float32 \[4\] there.*--tensor-parallel-size"):
        match(gqa_pools(range(2)), [gqa_pools(range(2), state=4)], nearest=0)


def test_a_worker_grants_nothing_to_a_host_that_is_not_its_peer():
    def answer_to(peers):
        with closing(ZmqSideChannel("127.0.0.1", peers)) as channel, zmq.Context() as context:
            host, port = channel.listen(0)
            channel.serve(lambda question: Released(question.claimant))
            with context.socket(zmq.DEALER) as line:
                line.connect(f"tcp://127.0.0.2:0;{host}:{port}")  # from another loopback address
                line.send(b"not a question")
                line.send(msgspec.msgpack.encode(Release("secret", "me")))
                return msgspec.msgpack.decode(line.recv(), type=Answer)

    assert answer_to(["127.0.0.0/24"]) == Released("me")
    assert answer_to([]) == Denied("me", "127.0.0.2 is not among its --kv-transfer-peers")


def connector(name, **options):
    return {"kv_connector": name, "kv_role": "kv_both", "kv_connector_extra_config": options}


@pytest.mark.parametrize(
    "config",
    [
        connector("OffloadingConnector", cpu_bytes_to_use=8.589934592e9, block_size=256),
        connector("SimpleCPUOffloadConnector"),
        connector("SimpleCPUOffloadConnector", cpu_bytes_to_use_per_rank=2**32, lazy_offload=False),
        connector(
            "MultiConnector", connectors=[connector("NixlConnector"), connector("SimpleCPUOffloadConnector")]
        ),
    ],
)
def test_vllms_connectors_mean_a_host_tier_of_the_same_size(config):
    given = parse_settings(["m", "--kv-transfer-config", json.dumps(config)]).kv
    assert given.host_bytes(2) == parse_settings(["m", "--kv-offloading-size", "8"]).kv.host_bytes(2) == 2**32
    assert bool(given.nixl) == (config["kv_connector"] == "MultiConnector")


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ('--kv-transfer-config {"kv_connector":"LMCacheConnectorV1"}', "LMCacheConnectorV1"),
        ('--kv-transfer-config {"kv_connector":"OffloadingConnector"}', "cpu_bytes_to_use"),
        ("--kv-transfer-peers prefill.example", "--kv-transfer-peers"),
        ("--kv-transfer-host 0.0.0.0", "--kv-transfer-host"),
        (f"{NIXL} --kv-transfer-peers 10.0.0.0/8", "--kv-transfer-host"),
        ("--kv-offloading-size 1000000", "GiB are free"),
    ],
)
def test_settings_that_cannot_work_are_named(flags, named):
    with pytest.raises(StartupError, match=named):
        check_host_budget(parse_settings(["m", *flags.split()]))
