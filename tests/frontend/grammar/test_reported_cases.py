"""Faults that users of other servers met, each with a model's output and the right reply."""

import json
from pathlib import Path

import httpx
import pytest

from moeserve.engine.structured_output.compiler import GrammarCompiler
from tests.support.chat_model import allowed_tokens
from tests.support.scripted_api import EOS, VOCAB_SIZE, encode, serving, write_text_files

ROOT = Path(__file__).parents[4]
CASES = sorted(
    path
    for kind in ("dsml", "xml", "schema", "stop", "lookahead")
    for path in ROOT.glob(f"shared/cases/agents/{kind}-*.json")
)
FORBIDDEN = {"dsml-markup-with-tool-choice-none", "schema-date-not-leap-year"}
OUTPUTS = {"schema-unknown-format": '{"v": "abc"}', "schema-zod-record": '{"v": {"a": "b"}}'}


def allows(matcher, tokens):
    for token in tokens:
        if token not in allowed_tokens(matcher.bitmasks()[0]):
            return False
        matcher.advance([token])
    return True


@pytest.mark.parametrize("path", CASES, ids=lambda path: path.stem)
async def test_case(path, tmp_path):
    case = json.loads(path.read_text())
    output = case.get("model_output") or case.get("model_wants_to_write") or OUTPUTS[path.stem]
    chat = {name: str(ROOT / v) if name == "chat_template" else v for name, v in case["server"].items()}
    if path.stem in OUTPUTS:
        output = f"</think>{output}"
    elif "chat_template" not in chat and case["request"]["chat_template_kwargs"]["enable_thinking"]:
        output = f"<think>{output}"  # the stand-in template opens no thought
    async with serving(chat=chat) as server, httpx.AsyncClient(base_url=server.url, timeout=60) as http:
        server.engine.reply = output
        response = await http.post(case["route"], json=case["request"])
    assert response.status_code == 200, response.text

    if (sampling := server.engine.submitted[0].sampling).grammar or path.stem in FORBIDDEN:
        matcher = GrammarCompiler(write_text_files(tmp_path) / "tokenizer.json", VOCAB_SIZE).compile(sampling)
        assert allows(matcher, [*encode(output), EOS]) == (path.stem not in FORBIDDEN)
    if path.stem not in {*FORBIDDEN, *OUTPUTS}:
        choice = response.json()["choices"][0]
        calls = [call["function"] for call in choice["message"].get("tool_calls") or ()]
        calls = [{"name": call["name"], "arguments": json.loads(call["arguments"])} for call in calls]
        got = choice | choice["message"] | {"tool_calls": calls}
        assert {field: got[field] for field in case["expected"]} == case["expected"]
