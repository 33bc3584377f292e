import itertools
import json
import os
import tracemalloc
from pathlib import Path

import pytest

from moeserve.config.model import DEFAULT_MODEL
from moeserve.errors import StartupError
from moeserve.frontend.chat.conversation import Chat, Constraint, Message, NamedTool, Tool, ToolCall
from moeserve.frontend.chat.parsers.dialects import DIALECTS
from moeserve.frontend.chat.prompts.efforts import EFFORTS
from moeserve.frontend.errors import InvalidRequest
from moeserve.frontend.tokenizer import Tokenizer
from tests.support.chat_model import CHATML, chat_format, write_chat_model

SCHEMA = {"type": "object", "properties": {"city": {"type": "string", "description": "<Zürich> & 'more'"}}}
TOOLS = [Tool("weather", "Forecast 🌦", SCHEMA), Tool("ping", strict=True)]
CALLS = (
    ToolCall("a", "weather", '{"city": "Zürich", "days": [1, 2], "wet": true}'),
    ToolCall("b", "ping", "{}"),
)
SYSTEM, USER = Message("system", "Be brief."), Message("user", " Weather? {{ 1 + 1 }}\n")
ROUND = [
    Message("assistant", reasoning="Two calls.", tool_calls=CALLS),
    Message("tool", "Rain", tool_call_id="a"),
    Message("tool", "pong", tool_call_id="b"),
]
ANSWER = Message("assistant", "It rains. ", reasoning="So.")
HISTORIES = [
    [USER],
    [SYSTEM, USER, ANSWER, USER],
    [USER, Message("assistant", "<think>\nold\n</think>\n\nHi"), USER],
    [SYSTEM, USER, *ROUND],
    [USER, *ROUND, ANSWER, USER, Message("assistant", "Again.", tool_calls=CALLS[:1]), ROUND[1]],
]
OWN_TEMPLATE = """\
{{ bos_token }}
{% for tool in tools or [] %}
    {{ tool | tojson(indent=2) }}
{% endfor %}
{% for message in messages %}
    {% if message.role == "nobody" %}{% continue %}{% endif %}
    {% generation %}<|im_start|>{{ message.role }}{{ message.reasoning_content }}{{ message.content | trim }}
    {%- for call in message.tool_calls or [] %}<tool_call>{{ call.function | tojson }}{% endfor %}
    {{- eos_token }}{% endgeneration %}
{% endfor %}
{{ "go" if add_generation_prompt }} {{ enable_thinking }} {{ strftime_now("%%") }}
"""
TEMPLATES = Path(
    os.environ.get("MOESERVE_TEST_TEMPLATES", Path(__file__).parents[4] / "shared/chat_templates")
)
PUBLISHED = sorted(TEMPLATES.glob("*.jinja"))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_chat_model(tmp_path_factory.mktemp("model"), template=None)


@pytest.fixture(scope="module")
def oracle(folder):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(folder)


def openai_form(message, parse_arguments):
    def call(each):
        arguments = json.loads(each.arguments) if parse_arguments else each.arguments
        return {"id": each.id, "type": "function", "function": {"name": each.name, "arguments": arguments}}

    extras = {
        "reasoning_content": message.reasoning,
        "tool_calls": [call(each) for each in message.tool_calls],
        "tool_call_id": message.tool_call_id,
    }
    return {"role": message.role, "content": message.content, **{k: v for k, v in extras.items() if v}}


@pytest.mark.parametrize("file", [None, *PUBLISHED], ids=lambda file: file.stem if file else "own")
def test_prompts_equal_those_of_transformers(folder, oracle, file):
    source = file.read_text() if file else OWN_TEMPLATE
    model, tokenizer = chat_format(folder, chat_template=source), Tokenizer(folder)
    is_deepseek = "<｜tool▁sep｜>" in source  # V3's templates ignore tools, and take arguments as text
    functions = [
        {"name": "weather", "description": "Forecast 🌦", "parameters": SCHEMA},
        {"name": "ping", "strict": True},
    ]
    switch = "thinking" if is_deepseek else "enable_thinking"
    cases = [(history, {"add_generation_prompt": flag}) for history in HISTORIES for flag in (True, False)]
    cases.append(([USER, ANSWER], {"continue_final_message": True, "add_generation_prompt": False}))
    for history, ending in cases:
        for with_tools in (False,) if is_deepseek else (False, True):
            for variables in ({}, {switch: True}, {switch: False}):
                expected = oracle.apply_chat_template(
                    [openai_form(message, not is_deepseek) for message in history],
                    tools=[{"type": "function", "function": f} for f in functions] if with_tools else None,
                    chat_template=source,
                    **ending,
                    **variables,
                )["input_ids"]
                prompt = model.render(Chat(history, TOOLS * with_tools, template_kwargs=variables, **ending))
                assert prompt == oracle.decode(expected)
                assert tokenizer.encode(prompt, False) == expected


@pytest.mark.real_model
def test_the_default_models_prompts_equal_those_of_transformers():
    from huggingface_hub import snapshot_download
    from transformers import AutoTokenizer

    folder = Path(snapshot_download(DEFAULT_MODEL, allow_patterns=["*.json", "*.txt"]))
    model, tokenizer, oracle = chat_format(folder), Tokenizer(folder), AutoTokenizer.from_pretrained(folder)
    tools = [{"type": "function", "function": {"name": "ping", "strict": True}}]
    for history in HISTORIES[:3]:  # its template leaves out earlier calls, which we add
        for count in (0, 1):
            messages = [openai_form(message, True) for message in history]
            expected = oracle.apply_chat_template(messages, tools * count or None, add_generation_prompt=True)
            assert (
                tokenizer.encode(model.render(Chat(history, TOOLS[1:] * count)), False)
                == expected["input_ids"]
            )


@pytest.mark.parametrize(
    "source",
    [pytest.param({"model_type": name}, id=name) for name in ("deepseek_v32", "deepseek_v4", "deepseek_v41")]
    + [pytest.param({"chat_template": CHATML, "tool_call_parser": name}, id=name) for name in DIALECTS]
    + [pytest.param({"chat_template": str(file)}, id=file.stem) for file in PUBLISHED],
)
def test_tools_calls_and_results_reach_the_prompt_once(folder, source):
    prompt = chat_format(folder, **source).render(Chat([SYSTEM, USER, *ROUND], TOOLS))
    assert "weather" in prompt and "ping" in prompt
    assert prompt.count(json.dumps(SCHEMA)) + prompt.count(json.dumps(SCHEMA, ensure_ascii=False)) == 1
    assert [prompt.count(text) for text in ("Be brief.", "[1, 2]", "Rain", "pong")] == [1, 1, 1, 1]


@pytest.mark.parametrize("file", PUBLISHED, ids=lambda file: file.stem)
def test_the_parser_chosen_from_a_template_reads_the_calls_that_it_writes(folder, file):
    model, chat = chat_format(folder, chat_template=str(file)), Chat([USER], TOOLS)
    history = model.render(Chat([USER, ROUND[0]], add_generation_prompt=False))
    parser = model.reply_format(chat, [], None, None).new_parser()
    parser.feed(history)
    assert parser.num_calls == 2


KIMI_TEMPLATE = (
    "{% if tools %}tool_declare<|im_middle|>{{ tools | tojson }}{% endif %}"
    "{% for m in messages %}{% for call in m.tool_calls or [] %}"
    "|{{ call.id }}<|tool_call_argument_begin|>{{ call.function.arguments | tojson }}"
    "{% endfor %}{% if m.role == 'tool' %}|Return of {{ m.tool_call_id }} {{ m.content }}{% endif %}"
    "{% endfor %}"
)


@pytest.mark.parametrize("template", [KIMI_TEMPLATE, KIMI_TEMPLATE.partition("{% for")[0]])
def test_kimi_reads_its_tools_with_sorted_keys_as_its_own_tokenizer_gives_them(folder, template):
    schema = {"type": "object", "properties": {"b": {"enum": [2, 1]}, "a": {}}}
    assert chat_format(folder, chat_template=template).render(Chat([USER], [Tool("f", "Eff", schema)])) == (
        'tool_declare<|im_middle|>[{"function": {"description": "Eff", "name": "f", "parameters": '
        '{"properties": {"a": {}, "b": {"enum": [2, 1]}}, "type": "object"}}, "type": "function"}]'
    )


@pytest.mark.parametrize(
    ("given", "shown"),
    [
        (("call_9", "toolu_3"), ("functions.f:0", "functions.g:1", "functions.f:2", "functions.g:3")),
        (("", ""), ("functions.f:0", "functions.g:1", "functions.f:2", "functions.g:3")),
        (("functions.f:7", "g:8"), ("functions.f:7", "functions.g:1", "functions.f:7", "functions.g:3")),
    ],
)
def test_kimi_sees_call_ids_that_name_their_functions(folder, given, shown):
    calls = tuple(ToolCall(call_id, name, "{}") for call_id, name in zip(given, "fg", strict=True))
    turn = [
        Message("assistant", tool_calls=calls),
        *(Message("tool", c.name, tool_call_id=c.id) for c in calls),
    ]
    expected = "|{0}<|tool_call_argument_begin|>{{}}|{1}<|tool_call_argument_begin|>{{}}"
    expected += "|Return of {0} f|Return of {1} g"
    prompt = chat_format(folder, chat_template=KIMI_TEMPLATE).render(Chat([USER, *turn, *turn]))
    assert prompt == expected.format(*shown[:2]) + expected.format(*shown[2:])


def test_deepseek_is_told_of_tools_as_its_model_card_says(folder):
    template = "{% for m in messages %}{{ m.content }}|{% endfor %}{# <｜tool▁sep｜> #}"
    prompt = chat_format(folder, chat_template=template).render(
        Chat([SYSTEM, USER], [Tool("f", "Eff", {"a": 1})])
    )
    assert prompt.startswith(
        "Be brief.\n\n## Tools\nYou have access to the following tools:\n\n"
        '### f\nDescription: Eff\n\nParameters: {"a": 1}\n\n'
        "IMPORTANT: ALWAYS adhere to this exact format for tool use:\n"
        "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>"
        "tool_call_name<｜tool▁sep｜>tool_call_arguments<｜tool▁call▁end｜>"
        "{additional_tool_calls}<｜tool▁calls▁end｜>\n"
    )


def test_a_system_message_that_the_template_refuses_stays_in_place(folder):
    check = "{% for m in messages[1:] if m.role == 'system' %}{{ raise_exception('No') }}{% endfor %}"
    chat = Chat([SYSTEM, SYSTEM, USER, ANSWER, Message("system", "Late")], add_generation_prompt=False)
    prompt = chat_format(folder, chat_template=check + CHATML).render(chat)
    assert prompt.startswith("<|im_start|>system\nBe brief.\n\nBe brief.<|im_end|>")
    assert prompt.endswith("<|im_start|>user\nLate<|im_end|>\n")


@pytest.mark.parametrize(
    ("fields", "default", "thought"),
    [
        ({}, {}, "possible"),
        ({}, {"thinking": False}, "none"),
        ({"reasoning_effort": "low"}, {"enable_thinking": False}, "open"),
        ({"reasoning_effort": "none"}, {}, "none"),
        ({"reasoning_effort": "none", "template_kwargs": {"thinking": True}}, {}, "open"),
        ({"messages": [Message("user", "What is <think>")]}, {}, "possible"),
        ({"messages": [USER, Message("assistant", "<think>So")], "continue_final_message": True}, {}, "open"),
        ({"messages": [USER, Message("assistant", "So")], "continue_final_message": True}, {}, "none"),
    ],
)
def test_thinking_switches(folder, fields, default, thought):
    model = chat_format(folder, chat_template=CHATML, default_chat_template_kwargs=default)
    chat = Chat(**{"messages": [USER], **fields})
    form = model.reply_format(chat, Tokenizer(folder).encode(model.render(chat), False), None, 5)
    assert form.shape.thought == thought
    assert (form.thinking and form.thinking.already_open) == {"none": None, "open": True, "possible": False}[
        thought
    ]


def test_a_bare_prompt_holds_its_grammar_back_only_for_an_open_thought(folder):
    model, tokenizer = chat_format(folder, chat_template=CHATML), Tokenizer(folder)
    forms = [
        model.reply_format(None, tokenizer.encode(prompt, False), Constraint("json_object"), None)
        for prompt in ("Hi<think>\n", "Hi")
    ]
    assert [form.thinking is not None for form in forms] == [True, False]


@pytest.mark.parametrize(
    "attempt",
    ["{{ ''.__class__.__mro__ }}", "{{ messages.append(1) }}", "{% include 'other' %}", "{{ 1 / 0 }}"],
)
def test_a_template_that_leaves_its_sandbox_or_fails_refuses_the_request(folder, attempt):
    with pytest.raises(InvalidRequest, match="chat template"):
        chat_format(folder, chat_template=attempt).render(Chat([USER]))


@pytest.mark.parametrize(
    ("chat", "field"),
    [
        (Chat([USER], [Tool("two words")]), "tools[0].name"),
        (Chat([USER], [Tool("f"), Tool("f")]), "tools[1].name"),
        (Chat([USER], TOOLS, NamedTool("other")), "tool_choice"),
        (Chat([USER], [], "required"), "tool_choice"),
        (Chat([USER], TOOLS, allowed_tools=frozenset(["other"])), "tool_choice"),
    ],
)
def test_a_bad_chat_names_its_field(folder, chat, field):
    with pytest.raises(InvalidRequest) as refusal:
        chat_format(folder, chat_template=CHATML).render(chat)
    assert refusal.value.field == field


@pytest.mark.parametrize("arguments", ['{"city": "Zür', "[]", '{"a": 1e999}', "[" * 500 + "]" * 500])
@pytest.mark.parametrize("parser", ["hermes", "qwen3_xml", "deepseek_v4"])
def test_a_broken_call_in_the_history_is_shown_as_it_was(folder, parser, arguments):
    history = [USER, Message("assistant", tool_calls=(ToolCall("", "f", arguments),)), USER]
    prompt = chat_format(folder, chat_template=CHATML, tool_call_parser=parser).render(Chat(history))
    assert arguments in prompt.replace('\\"', '"')


@pytest.mark.parametrize("file", PUBLISHED, ids=lambda file: file.stem)
def test_published_templates_take_every_effort_and_role(folder, file):
    model = chat_format(folder, chat_template=str(file))
    for effort in EFFORTS:
        assert model.render(Chat([USER], reasoning_effort=effort))
        assert model.render(Chat([USER], template_kwargs={"reasoning_effort": effort}))
    before = model.render(Chat([SYSTEM, USER, *ROUND], TOOLS))
    for role in ("developer", "reminder", "latest_reminder"):
        after = model.render(Chat([SYSTEM, USER, *ROUND, Message(role, "Hurry.")], TOOLS))
        assert after.startswith(before.partition("pong")[0]) and "Hurry." in after


def test_an_effort_maps_to_the_nearest_that_the_template_takes(folder):
    template = (
        "{% set effort = reasoning_effort | default('its own') %}{{ effort }}"
        "{% if effort not in ('its own', 'low', 'medium', 'xhigh') %}{{ raise_exception('No') }}{% endif %}"
    )
    model = chat_format(folder, chat_template=template)
    shown = [model.render(Chat([USER], reasoning_effort=effort)) for effort in (None, *EFFORTS)]
    assert shown == ["its own", "its own", "low", "low", "medium", "xhigh", "xhigh", "xhigh"]


def test_an_instruction_in_a_tool_loop_is_no_new_question(folder):
    check = "{% for m in messages[1:] if m.role == 'system' %}{{ raise_exception('No') }}{% endfor %}"
    chat = Chat([USER, *ROUND, Message("system", "Late")])
    prompt = chat_format(folder, chat_template=check + CHATML).render(chat)
    assert "tool\npong\n\n<system-reminder>\nLate\n</system-reminder><|im_end|>" in prompt


@pytest.mark.parametrize("items", [20_000, 200_000])
def test_indenting_a_deep_value_takes_memory_in_step_with_its_size(folder, items):
    value = [0] * items
    for _ in range(100):
        value = [value]
    chat = Chat([USER], [Tool("f", parameters={"default": value})])
    model = chat_format(folder, chat_template=OWN_TEMPLATE)
    tracemalloc.start()
    try:
        with pytest.raises(InvalidRequest, match="nest their values less deeply"):
            model.render(chat)
        assert tracemalloc.get_traced_memory()[1] < 20 * chat.size()
    finally:
        tracemalloc.stop()


def test_a_template_whose_work_outgrows_its_input_is_stopped(folder, monkeypatch):
    squared = "{% for a in messages %}{% for b in messages %}{{ b.content }}{% endfor %}{% endfor %}"
    model = chat_format(folder, chat_template=squared)
    with pytest.raises(InvalidRequest, match="times as long"):
        model.render(Chat([Message("user", "x" * 1000)] * 1000))
    monkeypatch.setattr("time.thread_time", itertools.count().__next__)
    with pytest.raises(InvalidRequest, match="takes too long"):
        model.render(Chat([Message("user")] * 1000))


def test_a_call_with_no_arguments_may_be_written_in_three_ways(folder):
    model = chat_format(folder, chat_template=CHATML)
    histories = (
        [USER, Message("assistant", tool_calls=(ToolCall("", "f", text),))] for text in ("{}", "", "null")
    )
    assert len({model.render(Chat(history)) for history in histories}) == 1


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"chat_template": "missing.jinja"}, "neither a file"),
        ({"chat_template": "\n{% if %}"}, "line 2"),
        ({"chat_template": os.devnull}, "is empty"),
        ({"tool_call_parser": "other"}, "hermes"),
        ({"reasoning_parser": "other"}, "qwen3"),
    ],
)
def test_bad_flags_stop_start_up(folder, settings, words):
    with pytest.raises(StartupError, match=words):
        chat_format(folder, **settings)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_template_file_wins_however_it_was_saved(tmp_path, encoding):
    write_chat_model(tmp_path, [{"name": "default", "template": "{{ 'listed' }}"}])
    assert chat_format(tmp_path).render(Chat([USER])) == "listed"
    (tmp_path / "chat_template.jinja").write_bytes("é\r\n{{ 1 }}\r\n".encode(encoding))
    assert chat_format(tmp_path).render(Chat([USER])) == "é\n1"


def test_a_model_with_no_template_says_so(folder):
    with pytest.raises(InvalidRequest, match="--chat-template"):
        chat_format(folder).render(Chat([USER]))
