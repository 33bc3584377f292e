"""Two nodes: over loopback, and in two network namespaces where the machine lets us make them."""

import asyncio
import random
import shutil
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest
from msgspec.structs import replace

from moeserve.cli.flags import parse_settings
from moeserve.errors import StartupError
from moeserve.ipc.messages import Stop
from moeserve.supervisor.nodes import FirstNode, OtherNode
from moeserve.supervisor.watch import Watch
from tests.support.fake_traffic import open_streams
from tests.support.server import ROOT, has_ended, running_server, wait_until

SLOW = {"step_seconds": 0.02}
PORTS_NEEDED = 8
ADDRESSES = ["10.77.0.1", "10.77.0.2"]


def free_run_of_ports():
    while True:
        first = random.SystemRandom().randrange(10_000, 30_000)  # below those that the system hands out
        try:
            for port in range(first, first + PORTS_NEEDED):
                socket.create_server(("127.0.0.1", port)).close()
        except OSError:
            continue
        return first


@contextmanager
def two_nodes(model, *flags, second=(), wrappers=((), ()), fake=SLOW):
    flags = [model, "--nnodes", 2, "--master-port", free_run_of_ports(), *flags]
    with (
        running_server(*flags, fake=fake, wait=False, wrapper=wrappers[0]) as first,
        running_server(
            *flags, "--node-rank", 1, *second, fake=fake, wait=False, wrapper=wrappers[1]
        ) as other,
    ):
        yield first, other


def test_two_nodes_serve_together_and_sigterm_to_either_drains_both(model):
    with two_nodes(model, "-dp", 2, "-ep", second=["--api-server-count", 3]) as (first, second):
        first.wait_until_ready()
        links = [
            link
            for node in (first, second)
            for child in node.children().values()
            for link in child.net_connections()
        ]
        assert {link.laddr.ip for link in links if link.status == "LISTEN"} == {"127.0.0.1"}
        with open_streams(first.url, 4, 50) as endings:
            second.process.terminate()
        assert endings == [("length", 50)] * 4
        assert first.wait_for_exit() == second.wait_for_exit() == 0


def test_a_node_with_other_flags_is_refused_and_the_absent_ranks_are_named(model):
    with two_nodes(model, "-dp", 4, "--join-timeout", 8, second=["--quantization", "fp8"]) as (first, second):
        assert (
            second.wait_for_exit() == 1 and "--quantization is fp8 on node 1 but None on node 0" in second.log
        )
        assert first.wait_for_exit() == 1 and "node 1 (ranks 2 to 3) to join" in first.log


async def test_joining_needs_the_keys_and_a_refused_node_disturbs_nothing(tmp_path):
    flags = ["-dp", "2", "--nnodes", "2", "--master-port", str(free_run_of_ports())]
    settings = parse_settings([*flags, "--api-key", "a", "b"])
    first = FirstNode(settings, watch := Watch())
    await first.api_wiring(tmp_path)
    meeting = asyncio.create_task(first.meet())

    async def join(keys, rank=1):
        api, parallel = replace(settings.api, api_key=keys), replace(settings.parallel, node_rank=rank)
        node = OtherNode(replace(settings, api=api, parallel=parallel), own_watch := Watch())
        await node.meet()
        return node, own_watch

    refused = await asyncio.gather(*map(join, [(), ("a",), ("c",)]), join(("a", "b"), 2))
    reasons = await asyncio.gather(*(own_watch.failure() for _, own_watch in refused))
    assert ["--api-key" in reason for reason in reasons] == [True, True, True, False]
    assert not meeting.done() and not watch.has_failed
    other, _ = await join(("b", "a"))
    await meeting
    ours, theirs = await asyncio.gather(first.rank_wiring(tmp_path), other.rank_wiring(tmp_path))
    assert ours == theirs and ours.network.own_address == "127.0.0.1"
    await asyncio.gather(*(node.close(Stop()) for node in (first, other, *(node for node, _ in refused))))


@pytest.mark.parametrize("different", [None, "config.json", "weight files"])
async def test_nodes_must_hold_the_same_checkpoint(tmp_path, different):
    flags = ["-dp", "2", "--nnodes", "2", "--master-port", str(free_run_of_ports())]
    nodes = (
        FirstNode(parse_settings(flags), Watch()),
        OtherNode(parse_settings([*flags, "--node-rank", "1"]), Watch()),
    )
    configs = ['{"a": 1, "b": 2}', '{"a": 1}' if different == "config.json" else '{"b":2,"a":1}']
    for index, encoding in enumerate(("utf-8", "utf-16")):
        (folder := tmp_path / str(index)).mkdir()
        (folder / "config.json").write_text(configs[index], encoding)
        values = random.Random(index * (different == "weight files")).randbytes(2**17)
        (folder / "model.safetensors").write_bytes(bytes(2**15) + values)
    await nodes[0].api_wiring(tmp_path)
    await asyncio.gather(*(node.meet() for node in nodes))
    waiting = asyncio.create_task(nodes[1].rank_wiring(tmp_path / "1"))
    if different:
        with pytest.raises(StartupError, match=f"do not have the same {different}.$"):
            await nodes[0].rank_wiring(tmp_path / "0")
        waiting.cancel()
    else:
        assert await nodes[0].rank_wiring(tmp_path / "0") == await waiting
    await asyncio.gather(*(node.close(Stop()) for node in nodes))


def test_a_node_that_finds_no_node_0_says_so(model):
    flags = [
        "-dp",
        2,
        "--nnodes",
        2,
        "--node-rank",
        1,
        "--join-timeout",
        0.5,
        "--master-port",
        free_run_of_ports(),
    ]
    with running_server(model, *flags, fake=True, wait=False) as server:
        assert server.wait_for_exit() == 1 and "Node 0 did not answer at 127.0.0.1" in server.log


@pytest.fixture
def namespaces():
    """Command prefixes that enter two fresh network namespaces, joined only by a link of their own."""
    if not all(map(shutil.which, ("ip", "unshare", "nsenter"))) or subprocess.call(["unshare", "-n", "true"]):
        pytest.skip("needs the right to make network namespaces")
    with ExitStack() as stack:
        holders = [
            stack.enter_context(subprocess.Popen(["unshare", "-n", "cat"], stdin=subprocess.PIPE))
            for _ in "ab"
        ]
        own = Path("/proc/self/ns/net").readlink()
        wait_until(lambda: all(Path(f"/proc/{holder.pid}/ns/net").readlink() != own for holder in holders))
        wrappers = [["nsenter", "-t", str(holder.pid), "-n"] for holder in holders]
        link = f"ip link add wire type veth peer name wire netns {holders[1].pid}"
        if subprocess.call([*wrappers[0], *link.split()]):
            pytest.skip("needs veth devices")
        for wrapper, address in zip(wrappers, ADDRESSES, strict=True):
            for command in (f"addr add {address}/24 dev wire", "link set wire up", "link set lo up"):
                subprocess.check_call([*wrapper, "ip", *command.split()])
        yield wrappers


@contextmanager
def streams_inside(wrapper, url, max_tokens):
    """`open_streams` from within a namespace. The list gets the kinds of the endings."""
    script = (
        "from tests.support.fake_traffic import open_streams\n"
        f"with open_streams({url!r}, 4, {max_tokens}) as endings: print(flush=True)\n"
        "print(*(ending.kind for ending in endings))"
    )
    kinds = []
    with subprocess.Popen(
        [*wrapper, sys.executable, "-c", script], cwd=ROOT, stdout=subprocess.PIPE
    ) as client:
        client.stdout.readline()
        yield kinds
        kinds += client.stdout.read().decode().split()


def cut_the_link(nodes, wrappers):
    subprocess.check_call([*wrappers[1], "ip", "link", "set", "wire", "down"])


def kill_the_second_node(nodes, wrappers):
    nodes[1].process.send_signal(signal.SIGKILL)


def kill_a_rank_on_the_first(nodes, wrappers):
    nodes[0].children()["rank 0"].kill()


@pytest.mark.parametrize(
    ("fault", "real"),
    [
        (cut_the_link, False),
        pytest.param(kill_a_rank_on_the_first, False, marks=pytest.mark.slow),
        pytest.param(cut_the_link, True, marks=pytest.mark.slow),
        pytest.param(kill_the_second_node, True, marks=pytest.mark.slow),
    ],
)
def test_a_fault_between_namespaces_ends_both_nodes(model, namespaces, tmp_path, fault, real):
    if real:
        from tests.support.checkpoints import write_checkpoint

        model = write_checkpoint(tmp_path, max_position_embeddings=4096).folder
    flags = ["-dp", 2, "-ep", "--master-addr", ADDRESSES[0], "--watchdog-timeout", 5, "--device", "cpu"]
    with two_nodes(model, *flags, wrappers=namespaces, fake=not real and SLOW) as nodes:
        nodes[0].wait_until_ready()
        children = [child for node in nodes for child in node.children().values()]
        with streams_inside(namespaces[0], nodes[0].url, 8) as before:
            pass
        with streams_inside(namespaces[0], nodes[0].url, 4000) as after:
            fault(nodes, namespaces)
        assert (before, after) == (["length"] * 4, ["error"] * 4)
        assert all(node.wait_for_exit() != 0 for node in nodes)
        wait_until(lambda: all(map(has_ended, children)), 20)
