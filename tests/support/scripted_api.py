"""A real frontend and HTTP server over an engine that says what it is told to."""

import asyncio
import contextlib
import json
import tempfile
from dataclasses import dataclass
from itertools import count, cycle
from pathlib import Path

import msgspec
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from moeserve.api.http.server import start_http
from moeserve.config import Settings
from moeserve.frontend.service import Frontend
from moeserve.ipc.protocol import Logprobs, RankLoad, RankReady, SamplingParams, SequenceOutput, Started

EOS = 257
VOCAB_SIZE = 272  # wider than the tokenizer
MAX_MODEL_LEN = 4096
TEMPLATE = """\
{%- if tools %}<|im_start|>tools
{% for tool in tools %}{{ tool | tojson }}
{% endfor %}<|im_end|>{% endif -%}
{%- for message in messages -%}
<|im_start|>{{ message.role }}
{% if message.reasoning_content %}<think>{{ message.reasoning_content }}</think>{% endif -%}
{{ message.content }}
{%- for call in message.tool_calls or [] %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor -%}
<|im_end|>
{%- endfor -%}
{%- if add_generation_prompt %}<|im_start|>assistant
{% if enable_thinking is false %}<think></think>{% endif %}{% endif -%}
"""


def byte_tokenizer():
    """A token for each byte, so that every character outside ASCII is split, and a few markers."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({char: i for i, char in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|im_start|>", "<|im_end|>"])
    tokenizer.add_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>"])
    return tokenizer


TOKENIZER = byte_tokenizer()


def encode(text):
    return TOKENIZER.encode(text).ids


def write_text_files(folder, **generation_config):
    TOKENIZER.save(str(folder / "tokenizer.json"))
    tokenizer_config = {"eos_token": "<|im_end|>", "chat_template": TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(tokenizer_config))
    (folder / "generation_config.json").write_text(json.dumps(generation_config))
    return folder


@dataclass
class Submitted:
    prompt: list[int]
    sampling: SamplingParams
    priority: int
    cache_salt: str | None
    images: list

    @property
    def text(self):
        return TOKENIZER.decode(self.prompt, skip_special_tokens=False)


class ScriptedEngine:
    """Has EngineClient's interface. Every sequence says `reply` and the end token, over and over."""

    def __init__(self):
        self.reply = "Hello."
        self.tokens_per_step = 1
        self.cached_tokens = 0
        self.fail_after = None  # tokens
        self.loaded, self.moving = asyncio.Event(), asyncio.Event()
        self.moving.set()
        self.healthy = True
        self.ranks = [RankReady(0, "cpu", VOCAB_SIZE, MAX_MODEL_LEN, 64, 16, 1024)]
        self.loads = [RankLoad()]
        self.submitted = []
        self.running = {}
        self.cache_resets = 0
        self._ids = count()

    async def ready(self):
        await self.loaded.wait()
        return self.ranks[0]

    def submit(self, prompt, sampling, on_output, *, priority=0, cache_salt=None, images=(), **cache_hints):
        msgspec.msgpack.encode((prompt, sampling, priority))  # what cannot be sent fails here too
        self.submitted.append(Submitted(prompt, sampling, priority, cache_salt, list(images)))
        sequence_id = next(self._ids)
        reply = cycle([*(encode(self.reply) if isinstance(self.reply, str) else self.reply), EOS])
        self.running[sequence_id] = asyncio.create_task(
            self._run(sequence_id, prompt, sampling, reply, on_output)
        )
        return sequence_id

    def abort(self, sequence_ids):
        for sequence_id in sequence_ids:
            if task := self.running.pop(sequence_id, None):
                task.cancel()

    def reset_prefix_cache(self):
        self.cache_resets += 1

    async def _run(self, sequence_id, prompt, sampling, reply, on_output):
        started = Started(self.cached_tokens, 0.002, 0.01, scores(prompt[1:], sampling.prompt_logprobs))
        said, finish = 0, None
        while finish is None:
            await asyncio.sleep(0)
            await self.moving.wait()
            tokens = []
            while len(tokens) < self.tokens_per_step and said < sampling.max_tokens and finish is None:
                tokens.append(next(reply))
                said += 1
                if tokens[-1] in sampling.stop_token_ids and said > sampling.min_tokens:
                    finish = "stop"
            finish = finish or ("length" if said == sampling.max_tokens else None)
            output = SequenceOutput(sequence_id, tokens, finish, scores(tokens, sampling.logprobs), started)
            if self.fail_after is not None and said > self.fail_after:
                output = SequenceOutput(
                    sequence_id, [], finish := "error", error="The logits are not finite."
                )
            if finish:
                del self.running[sequence_id]
            on_output(output)
            started = None


def scores(tokens, alternatives):
    """Each token is the likeliest, and the vocabulary's last ids, which have no text, come next."""
    if alternatives is None:
        return None
    others = [*range(VOCAB_SIZE - 1, 0, -1)]
    values = [-0.25, *(-1.0 - rank for rank in range(len(others)))][:alternatives]
    return [Logprobs(-0.25, 1, [token, *others][:alternatives], values) for token in tokens]


@dataclass
class Server:
    url: str
    frontend: Frontend
    engine: ScriptedEngine
    loading: asyncio.Task


@contextlib.asynccontextmanager
async def serving(*, loaded=True, generation_config=None, image_format=None, **sections):
    """`sections` are those of Settings, as dicts. The model is served as `m`."""
    sections["api"] = {"port": 0, "grpc_port": 0, "served_model_name": ["m"], **sections.get("api", {})}
    settings = msgspec.convert(sections, Settings)
    with tempfile.TemporaryDirectory() as name:
        folder = write_text_files(Path(name), **generation_config or {})
        engine = ScriptedEngine()
        engine.ranks[0].image_format = image_format
        frontend = Frontend(settings, engine, folder)
        http = await start_http(frontend, 1)
        loading = asyncio.create_task(frontend.load(folder, folder))
        try:
            if loaded:
                engine.loaded.set()
                await loading
            scheme = "https" if settings.api.ssl_certfile else "http"
            yield Server(f"{scheme}://127.0.0.1:{http.port}", frontend, engine, loading)
        finally:
            loading.cancel()
            await frontend.drain(0)
            await http.stop()
            frontend.close()


async def until(condition, seconds=20):
    async with asyncio.timeout(seconds):
        while not condition():
            await asyncio.sleep(0.005)
