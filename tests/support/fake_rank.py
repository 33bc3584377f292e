"""Ranks with the real scheduler, loop and sockets around a fake runner: in threads, or under the supervisor.

`python -m tests.support.fake_rank FLAGS` is `moeserve serve` without torch. FAKE_RUNNER may hold
JSON arguments for FakeRunner.
"""

import asyncio
import json
import os
import signal
import sys
import tempfile
import threading
from contextlib import asynccontextmanager, closing, contextmanager
from pathlib import Path

from moeserve.checkpoint.config import read_config
from moeserve.config import Settings
from moeserve.engine.leader import Leader
from moeserve.engine.mailbox import Mailbox
from moeserve.engine.peers import Follower
from moeserve.engine.serving import take_steps
from moeserve.engine.structured_output.compiler import GrammarCompiler
from moeserve.frontend.engine_client import EngineClient
from moeserve.ipc.wiring import local_wiring
from tests.support.fake_runner import VOCAB_SIZE, FakeRunner
from tests.support.offline import Reply


@contextmanager
def fake_ranks(runners, settings=None, tokenizer_file=None):
    """Runs a rank in a thread for each runner. Yields the wiring."""
    settings, done = settings or Settings(), threading.Event()

    def work(runner, mailbox, index):
        with closing(mailbox):
            if index % settings.parallel.tensor_parallel_size:
                role = Follower(runner, mailbox)
            else:
                compiler = GrammarCompiler(tokenizer_file, runner.vocab_size) if tokenizer_file else None
                role = Leader(runner, compiler, mailbox, settings, wiring)
            while not done.is_set():
                role.turn()

    with tempfile.TemporaryDirectory() as run_dir:
        wiring = local_wiring(settings, Path(run_dir))
        threads = [
            threading.Thread(target=work, args=(runner, Mailbox(wiring.ranks[index]), index), daemon=True)
            for index, runner in enumerate(runners)
        ]
        for thread in threads:
            thread.start()
        try:
            yield wiring
        finally:
            done.set()
            for thread in threads:
                thread.join(2)


@asynccontextmanager
async def fake_engine(script=None, step_seconds=0.0, *, on_report=None, tokenizer_file=None, **options):
    """A ready EngineClient with one rank. `options` are FakeRunner's."""
    runner = FakeRunner(script, step_seconds, **options)
    with (
        fake_ranks([runner], tokenizer_file=tokenizer_file) as wiring,
        closing(EngineClient(wiring, 0, on_report)) as engine,
    ):
        await engine.ready()
        yield engine


async def ask(engine, prompt, sampling, **options):
    reply, ended = Reply(0), asyncio.Event()

    def take(output):
        reply.take(output)
        if output.finish_reason:
            ended.set()

    reply.id = engine.submit(prompt, sampling, take, **options)
    await asyncio.wait_for(ended.wait(), 60)
    return reply


def write_fake_model(folder):
    """All that a server with fake ranks needs: a config and a tokenizer with a token for each byte."""
    from tests.support.scripted_api import write_text_files  # it imports the API, which a rank does not need

    config = {"model_type": "qwen3_moe", "vocab_size": VOCAB_SIZE, "max_position_embeddings": 4096}
    (folder / "config.json").write_text(json.dumps(config))
    return write_text_files(folder)


def serve(child):
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    settings = child.settings
    from_flags = {
        "vocab_size": read_config(child.folder).vocab_size,
        "max_model_len": settings.model.max_model_len,
        "num_slots": settings.scheduler.max_num_seqs,
        "max_step_tokens": settings.scheduler.max_num_batched_tokens,
        "num_pages": settings.cache.num_gpu_blocks_override,
    }
    options = {name: value for name, value in from_flags.items() if value}
    take_steps(
        FakeRunner(**{"checks": False} | options | json.loads(os.environ.get("FAKE_RUNNER", "{}"))), child
    )


if __name__ == "__main__":
    from moeserve.cli.serve import main

    sys.exit(main(sys.argv[1:], "tests.support.fake_rank:serve"))
