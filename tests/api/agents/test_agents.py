"""Codex, Claude Code and openai-agents, unmodified, against a scripted model. `.ci/agents` installs them."""

import asyncio
import contextlib
import itertools
import json
import os
import re
import sys
from pathlib import Path

import pytest
from msgspec.structs import replace

from moeserve.frontend.chat.conversation import ToolCall
from moeserve.frontend.chat.parsers.dialects import write_calls
from moeserve.frontend.input import bounded_json
from tests.support.scripted_api import TOKENIZER, serving

TOOLS = Path(os.environ.get("AGENTS_TOOLS", "/nonexistent"))
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not TOOLS.exists(), reason="run .ci/agents")]

HERE = Path(__file__).parent
TASK = "When is high water at Oban?"
SUMMARY = "We were reading the harbour's log."
ANSWER = "High water is at 06:42."
PORT = {"port": "Oban"}
CONTEXT = 120_000  # a token is a byte here


class Model:
    """Takes its steps in turn, then reads the log until the context overflows, and answers once compacted."""

    def __init__(self, server, steps, bodies):
        self.url, self.turns = server.url, []
        self.last_calls = 1
        self._steps, self._bodies, self._engine = list(steps), bodies, server.engine
        self._dialect = server.frontend.model.chat_format.prompts.dialect
        self._submit, server.engine.submit = server.engine.submit, self.submit

    def submit(self, prompt, *rest, **options):
        text = TOKENIZER.decode(prompt, skip_special_tokens=False)
        said = self._say(text)
        self.turns.append((self._bodies[-1], text, said))
        opening = "" if text.endswith("<think>\n") else "<think>\n"
        thinks = not text.rstrip().endswith("</think>")
        thought, room = f"Thought {len(self.turns)}.", CONTEXT - len(prompt)
        if "read_log" in said and room < 20_000:  # so that the results cannot fit
            thought, said = thought + "." * (room - 3000), "\n".join([said] * self.last_calls)
        self._engine.reply = f"{opening}{thought}\n</think>\n\n{said}" if thinks else said
        return self._submit(prompt, *rest, **options)

    def _say(self, text):
        if SUMMARY in text:
            return ANSWER
        if "summary" in text.rpartition("<|im_start|>user")[2].lower() and not self._steps:
            return f"<summary>{SUMMARY}</summary>"
        step = self._steps.pop(0) if self._steps else ("read_log", PORT)
        if isinstance(step, str):
            return step
        name = re.findall(rf'"name": "(\w*{step[0]})"', text)[-1]
        return write_calls(self._dialect, [ToolCall("", name, json.dumps(step[1]))])


@contextlib.asynccontextmanager
async def scripted(steps, monkeypatch):
    bodies, decode = [], bounded_json.decode

    def record(data, kind, *rest):
        if kind.__name__ in ("ResponseRequest", "MessagesRequest"):
            bodies.append(json.loads(data))
        return decode(data, kind, *rest)

    monkeypatch.setattr(bounded_json, "decode", record)
    chat = {"chat_template": os.environ.get("AGENTS_TEMPLATE")}
    async with serving(loaded=False, chat=chat, api={"api_key": ["key"]}) as server:
        server.engine.ranks[0] = replace(server.engine.ranks[0], max_model_len=CONTEXT)
        server.engine.tokens_per_step = 64
        server.engine.loaded.set()
        await server.loading
        model = Model(server, steps, bodies)
        yield model
    check(model.turns, bodies)


def names_of(tools):
    for tool in tools:
        if tool.get("type") == "namespace":
            yield from names_of(tool["tools"])
        elif "name" in tool and not tool.get("defer_loading"):
            yield tool["name"]


def check(turns, bodies):
    for body, prompt, _ in turns:
        assert [name for name in names_of(body.get("tools", ())) if f'{name}"' not in prompt] == []
    working = [
        prompt for _, prompt, _ in turns[: next(i for i, turn in enumerate(turns) if SUMMARY in turn[2])]
    ]
    for earlier, later in itertools.pairwise(working):
        assert later.startswith(earlier.removesuffix("\n")), "a later turn would miss the prefix cache"
    assert "High water at Oban is at 06:42." in working[-1] and "[An image was left out" in working[-1]
    assert "Thought 1." in working[-1]
    assert len(bodies) > len(turns) and len(working[-1]) > CONTEXT - 25_000, "it never overflowed"
    assert turns[-1][2] == ANSWER and "Thought 1." not in turns[-1][1], "it never compacted"


async def run(home, *command, **variables):
    """Nothing of the user's own set-up or keys reaches an agent."""
    process = await asyncio.create_subprocess_exec(
        *command,
        cwd=home,
        env={"PATH": os.environ["PATH"], "HOME": str(home), **variables},
        stdin=asyncio.subprocess.DEVNULL,
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.STDOUT,
    )
    try:
        output = (await asyncio.wait_for(process.communicate(), 180))[0].decode()
    finally:
        if process.returncode is None:
            process.kill()
    print(output[-1500:])
    return output


CODEX_CONFIG = """\
model = "m"
model_provider = "moeserve"
model_context_window = {context}
check_for_update_on_startup = false
{catalog}
[model_providers.moeserve]
name = "moeserve"
base_url = "{url}/v1"
env_key = "MOESERVE_API_KEY"

[mcp_servers.harbour]
command = "{python}"
args = ["{harbour}"]
required = true

[analytics]
enabled = false

[feedback]
enabled = false

[features]
apps = false
plugins = false
daemon_auto_start = false
"""
# Codex searches for tools, and has its custom tool, only with a model that its catalog says can use them.
CODEX_MODEL = {
    "slug": "m",
    "display_name": "m",
    "base_instructions": "You are a coding agent.",
    "supported_reasoning_levels": [],
    "shell_type": "shell_command",
    "visibility": "list",
    "supported_in_api": True,
    "priority": 0,
    "support_verbosity": False,
    "truncation_policy": {"mode": "tokens", "limit": 10_000},
    "experimental_supported_tools": [],
    "apply_patch_tool_type": "freeform",
    "supports_search_tool": True,
}


@pytest.mark.parametrize("searches", [False, True])
async def test_codex(tmp_path, monkeypatch, searches):
    patch = "*** Begin Patch\n*** Add File: tides.txt\n+06:42\n*** End Patch\n"
    first = [("tool_search", {"query": "harbour"}), ("apply_patch", {"input": patch})] if searches else []
    (catalog := tmp_path / "models.json").write_text(json.dumps({"models": [CODEX_MODEL]}))
    (tmp_path / ".codex").mkdir()
    async with scripted([*first, ("tide_table", PORT), ("chart", PORT)], monkeypatch) as model:
        model.last_calls = 4  # Codex compacts in time, but then its request for the summary overflows
        places = {
            "url": model.url,
            "context": CONTEXT,
            "python": sys.executable,
            "harbour": HERE / "harbour.py",
        }
        config = CODEX_CONFIG.format(
            catalog=f'model_catalog_json = "{catalog}"' if searches else "", **places
        )
        (tmp_path / ".codex/config.toml").write_text(config)
        codex = [TOOLS / "node_modules/.bin/codex", "exec", "--skip-git-repo-check"]
        assert ANSWER in await run(tmp_path, *codex, TASK, MOESERVE_API_KEY="key")
    if searches:
        assert "tide_table" not in model.turns[0][1]
        assert "custom_tool_call_output" in [item.get("type") for item in model.turns[2][0]["input"]]


@pytest.mark.parametrize("searches", [False, True])
async def test_claude_code(tmp_path, monkeypatch, searches):
    wanted = ",".join(f"mcp__harbour__{name}" for name in ("tide_table", "chart", "read_log"))
    first = [("ToolSearch", {"query": f"select:{wanted}", "max_results": 3})] if searches else []
    servers = {"harbour": {"command": sys.executable, "args": [str(HERE / "harbour.py")]}}
    async with scripted([*first, ("tide_table", PORT), ("chart", PORT)], monkeypatch) as model:
        output = await run(
            tmp_path,
            *(TOOLS / "node_modules/.bin/claude", "--print", TASK, "--allowedTools", wanted),
            *("--strict-mcp-config", "--mcp-config", json.dumps({"mcpServers": servers})),
            ANTHROPIC_BASE_URL=model.url,
            ANTHROPIC_AUTH_TOKEN="key",
            ANTHROPIC_MODEL="m",
            ANTHROPIC_DEFAULT_HAIKU_MODEL="m",
            CLAUDE_CODE_MAX_CONTEXT_TOKENS="200000",  # more than there is, so that it overflows
            ENABLE_TOOL_SEARCH=json.dumps(searches),
            CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC="1",
            DISABLE_AUTOUPDATER="1",
        )
        assert ANSWER in output
    assert ("The harbour's tide_table." in model.turns[0][1]) != searches


async def test_openai_agents(tmp_path, monkeypatch):
    steps = [("berth_depth", PORT), ("tide_table", PORT), ("chart", PORT), "Shall I read the log?"]
    async with scripted(steps, monkeypatch) as model:
        command = [TOOLS / "python/bin/python", HERE / "sdk_agent.py", TASK]
        assert ANSWER in await run(
            tmp_path, *command, OPENAI_BASE_URL=f"{model.url}/v1", OPENAI_API_KEY="key"
        )
    assert "9 metres deep" in model.turns[1][1]
