import re
import shlex
import sys

import msgspec
import pytest

from moeserve.cli import COMMANDS, main
from moeserve.cli.compat import FOREIGN_FLAGS, SPELLINGS, TABLE
from moeserve.cli.flags import FLAGS, parse_command_line, parse_settings
from moeserve.config import Settings
from moeserve.errors import StartupError


def parse(line, **environ):
    return parse_settings(line.split(), environ)


def from_file(tmp_path, text, line="", encoding="utf-8"):
    (tmp_path / "config.yaml").write_bytes(text.encode(encoding))
    return parse(f"--config {tmp_path / 'config.yaml'} {line}")


def test_no_flags_give_the_defaults():
    assert parse("") == Settings()


def test_a_vllm_command_line():
    settings, remarks = parse_command_line(
        shlex.split(
            """Qwen/Qwen3-30B-A3B-FP8 --host 0.0.0.0 --gpu_memory_utilization=0.9 -tp 2 -ep
            --served-model-name a_b c --no-enable-prefix-caching --trust-remote-code -pp 1
            --speculative-config '{"method": "ngram", "num_speculative_tokens": 3}'
            --allowed-origins '["https://a.example"]' --compilation-config.level=3"""
        ),
        {},
    )
    assert settings.model.model == "Qwen/Qwen3-30B-A3B-FP8" and settings.cache.gpu_memory_utilization == 0.9
    assert settings.parallel.tensor_parallel_size == 2 and settings.parallel.enable_expert_parallel
    assert settings.api.served_model_name == ("a_b", "c")
    assert settings.api.allowed_origins == ("https://a.example",)
    assert settings.runner.speculative_config.num_speculative_tokens == 3
    assert not settings.scheduler.enable_prefix_caching
    assert {remark.split()[0] for remark in remarks} == {"--trust-remote-code", "-pp", "--compilation-config"}


@pytest.mark.parametrize(
    ("line", "same"),
    [
        ("--model-path m --tp-size 2 --context-length 9", "m -tp 2 --max-model-len 9"),
        ("--max-running-requests 8 --disable-radix-cache", "--max-num-seqs 8 --no-enable-prefix-caching"),
        ("--no_enable_prefix_caching", "--enable-prefix-caching=False"),
        ("--enforce-eager=true", "--no-enforce-eager --enforce-eager"),
        ("--hf-overrides.a.b_c 2 --hf_overrides.d=e", '--hf-overrides {"a":{"b_c":2},"d":"e"}'),
        ("--port 1 m --port 2", "m --port 2"),
        ("--api-key a --api-key b", "--api-key a b"),
        ("--log-level DEBUG --no-enable-lora --cpu-offload-gb 0", "--log-level debug"),
        (
            "--tensor-parallel 2 -n 2 -r 1 --kv-cache-memory 1G",
            "-tp 2 --nnodes 2 --node-rank 1 --kv-cache-memory-bytes 1G",
        ),
        ("-sc.method ngram -cc.cudagraph_mode=PIECEWISE -O3", "--speculative-config.method ngram"),
        ("--cudagraph-capture-sizes 1 2 4 --mm-encoder-tp-mode data m", "m"),
        ("--attention-backend FLASH_ATTN --moe-backend triton", "--moe-backend triton"),
        ("--load-format fastsafetensors --dtype bf16", "--load-format safetensors --dtype bfloat16"),
        (
            "--tool-call-parser qwen25 --reasoning-parser deepseek-r1",
            "--tool-call-parser hermes --reasoning-parser deepseek_r1",
        ),
        ("--max-model-len auto", "--max-model-len -1"),
        ("m --quantization None", "m"),
        ("-dp 4 -dpl 2 -dpr 2 --headless --api-server-count 0", "-dp 4 -n 2 -r 1"),
        (
            "--default-chat-template-kwargs.enable_thinking False",
            '--default-chat-template-kwargs {"enable_thinking":false}',
        ),
        ("--tp 8 --dp 4 --enable-dp-attention", "-dp 4 -tp 2 -ep"),
        ("--tp 8 --attn-dp-size 8 --max-running-requests 64", "-dp 8 -ep --max-num-seqs 8"),
        ("--tp 4 --ep 4", "-tp 4 -ep"),
        ("--tp 4 --moe-a2a-backend deepep", "-tp 4 -ep"),
        ("--tp 2 --dp 4", "-tp 2 -dp 4 --no-enable-expert-parallel"),
        ("--tp 2 --nnodes 2 --dist-init-addr a:5", "-tp 2 -n 2 --master-addr a --master-port 5"),
        ("-dp 4 -dpl 2 -dpa a -dpp 5", "-dp 4 -n 2 --master-addr a --master-port 5"),
        ("-dp 4 -dpl 2 -dpr 2", "-dp 4 -n 2 -r 1 --data-parallel-hybrid-lb"),
        ("-dp 6 -dpl 2 -dpr 4 --headless", "-dp 6 -n 3 -r 2"),
        ("--speculative-algo NEXTN", "-sc.method mtp -sc.num_speculative_tokens 3"),
        (
            "m --speculative-algorithm EAGLE --speculative-num-steps 2 --speculative-draft-model m",
            "m --spec-method mtp --spec-tokens 2",
        ),
        (
            "--speculative-algorithm NGRAM --speculative-num-draft-tokens 5",
            '-sc {"method":"ngram","num_speculative_tokens":4,"draft_sample_method":"greedy",'
            '"disable_by_batch_size":8}',
        ),
        (
            '--reasoning-config {"reasoning_parser":"qwen3","reasoning_end_str":""}',
            "--reasoning-parser qwen3",
        ),
        ('--rope-scaling {"factor":2}', '--hf-overrides {"rope_scaling":{"factor":2}}'),
        ("m --chunked-prefill-size -1 --tool-call-parser auto --sampling-defaults model", "m"),
    ],
)
def test_other_spellings(line, same):
    assert parse(line) == parse(same) != Settings()


@pytest.mark.parametrize(
    ("text", "value"),
    [("1k", 1000), ("1K", 1024), ("25.6k", 25_600), ("2G", 2**31), ("-1", -1), ("1e+06", 10**6)],
)
def test_sizes(text, value):
    assert parse(f"--max-model-len {text}").model.max_model_len == value


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("--enable-lora", "--enable-lora.*LoRA"),
        ("--enable-hierarchical-cache", "--kv-offloading-size"),
        ("--cpu-offload-gb 8", "--cpu-offload-gb"),
        ("--logprobs-mode raw_logits", "--logprobs-mode.*processed_logprobs"),
        ("--ssl-cert-reqs 2", "client certificates"),
        ("--hf-token secret", "set HF_TOKEN"),
        ("-x", "unknown flag -x"),
        ("-pp 2", "Remove -pp.*pipeline"),
        ("--max-model-length 5", "did you mean --max-model-len"),
        ("--max-model-len 1.5", "--max-model-len.*whole number"),
        ("--max-num-seqs 0", "--max-num-seqs"),
        ("--port 70000", "--port.*65535"),
        ("--port", "--port"),
        ("--gpu-memory-utilization nan", "not a number"),
        ("--dtype int4", "--dtype.*bfloat16"),
        ("--hf-overrides {a}", "--hf-overrides.*JSON"),
        ("--hf-overrides.a 1 --hf-overrides.a.b 2", "--hf-overrides"),
        ('--speculative-config {"metod":"mtp"}', "metod"),
        ("--enforce-eager=maybe", "--enforce-eager"),
        ("a --model b", "more than one model"),
        ("a --port 1 secret hidden", "^(?!.*secret).*without a flag after --port"),
        ("--enable-prefix-caching False", "write --enable-prefix-caching=False"),
        ("a --port 1 \N{EM DASH}enforce-eager", "after --port starts with a typographic dash"),
        ("--disable-prefix-caching", "did you mean --no-enable-prefix-caching"),
        ("--speculative-config {method:mtp}", "JSON object.*double quotes"),
        ("--kv-offloading-size 1 --no-enable-prefix-caching", "needs prefix caching"),
        ("--limit-mm-per-prompt.images 2", "unknown key 'images'"),
        *(
            (f"m --allowed-media-domains ::1 [::1] {host}", f"whole host names.*not '{re.escape(host)}'")
            for host in ("localhost:9000", "http://localhost", "localhost,127.0.0.1", "*.test", "[::1]:80")
        ),
        ("--nnodes 2", "1 ranks.*--nnodes 2"),
        ("--node-rank 1", "--node-rank 1"),
        ("--tp 8 --dp 3 --enable-dp-attention", "cannot make 3 groups"),
        ("-dp 4 -dpl 3", "must divide"),
        ("--tool-call-parser mistral", "mistral is unknown"),
        ("--api-key secret Qwen/Qwen3-32B", "--api-key takes every word"),
        ("--served-model-name a /models/b --port 1", "put MODEL before it"),
        ("-tp 2 -n 2 -dph", "needs --nnodes to divide"),
        ("--headless", "remove --headless"),
        ("--dist-init-addr a", "HOST:PORT"),
        ("--speculative-algorithm EAGLE3", "eagle3"),
        ("--speculative-algorithm EAGLE --speculative-draft-model-path other", "separate draft model"),
        ("--speculative-accept-threshold-acc 0.5", "would not have chosen"),
        ("--reasoning-config.reasoning_end_str Done.</think>", "reasoning markers"),
        ("--reasoning-config.other 1", "Remove --reasoning-config"),
        ("-ac.use_non_causal true", "use_non_causal"),
        ("--structured-outputs-config []", "JSON object"),
        ("--config /nowhere.yaml", "Cannot read /nowhere.yaml"),
    ],
)
def test_a_mistake_is_named_in_one_line(line, words):
    with pytest.raises(StartupError, match=words) as caught:
        parse(line)
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize(
    ("command", "typed", "meant"),
    [
        ("tune", "--trace", "--traces"),
        ("tune", "--max-model-length", "--max-model-len"),
        ("inspect", "--gpu-memroy", "--gpu-memory"),
    ],
)
def test_a_command_offers_its_own_flags_and_those_of_serve(capsys, command, typed, meant):
    assert main([command, typed, "1"]) != 0
    assert f"did you mean {meant}?" in capsys.readouterr().err


def test_a_space_after_a_backslash_is_not_the_model():
    with pytest.raises(StartupError, match="after --port: look for a space after a backslash"):
        parse_settings(["--port", "1", " "])


def test_a_refusal_lists_all_that_is_wrong():
    line = "m --enable-lora --max-loras 2 -pp 2 --prot 1 --port x --max-num-seqs 0 --block-size 0 --api-key="
    with pytest.raises(StartupError) as caught:
        parse(line)
    heading, *problems = str(caught.value).splitlines()
    assert heading == "7 things are wrong:"
    for named in ("--enable-lora, --max-loras", "-pp", "mean --port", "--max-num-seqs", "--block-size"):
        assert sum(named in problem for problem in problems) == 1


def test_the_table_gives_each_flag_one_result():
    groups = [
        TABLE["translated"],
        *(w for result in ("always", "ignored", "refused") for w in TABLE[result].values()),
    ]
    assert sum(len(words.split()) for words in groups) == len(FOREIGN_FLAGS)
    assert not FOREIGN_FLAGS.keys() & FLAGS.keys()
    known = FOREIGN_FLAGS.keys() | FLAGS.keys()
    assert not known & {spelling.removeprefix("--") for spelling in SPELLINGS}
    assert {name.removeprefix("no-").partition(".")[0] for name in SPELLINGS.values()} <= known


@pytest.mark.parametrize("result", ["always", "ignored", "refused"])
def test_every_flag_in_the_table_is_named_and_changes_no_setting(result):
    flags = {name: flag for name, flag in FOREIGN_FLAGS.items() if flag.result == result}
    words = [f"--{name}" + '={"x":1}' * (flag.arity != "switch") for name, flag in flags.items()]
    if result == "refused":
        with pytest.raises(StartupError) as caught:
            parse_command_line(words, {})
        said = str(caught.value)
    else:
        settings, remarks = parse_command_line(words, {})
        said = " ".join(remarks)
        assert msgspec.structs.replace(settings, runner=Settings().runner) == Settings()
    assert {f"--{name}" for name in flags} <= set(re.split(r"[\s,:]", said))


@pytest.mark.parametrize(
    "flags",
    [
        '--eplb-config {"window_size":5,"step_interval":6,"num_redundant_experts":7}',
        "--eplb-window-size 5 --eplb-step-interval 6 --num-redundant-experts 7",
    ],
)
def test_rebalancing_settings_need_their_switch(flags):
    settings, remarks = parse_command_line(["--enable-eplb", *flags.split()], {})
    assert msgspec.structs.astuple(settings.parallel.eplb_config) == (5, 6, 7) and not remarks
    assert parse_command_line(flags.split(), {}).remarks == [
        "--eplb-config changes nothing without --enable-eplb."
    ]


def test_a_value_taken_in_another_sense_is_remarked_on():
    assert parse_command_line(["--attention-backend=fa3"], {}).remarks == [
        "--attention-backend fa3 is taken as auto."
    ]


def test_the_key_comes_from_the_environment_unless_a_flag_gives_one():
    assert parse("", VLLM_API_KEY="[x").api.api_key == ("[x",)
    assert parse("--api-key y", VLLM_API_KEY="x").api.api_key == ("y",)
    assert parse("", VLLM_API_KEY="x\n").api.api_key == ("x",)


@pytest.mark.parametrize("blank", ["", "[]", '""', '" "', "null", "~", '[""]', '[a, ""]', "'[]'"])
def test_a_blank_key_in_a_file_refuses_the_start(tmp_path, blank):
    with pytest.raises(StartupError, match="--api-key is empty"):
        from_file(tmp_path, f"port: 1\napi_key: {blank}\n")


@pytest.mark.parametrize("blank", ["", " ", "\n", "[]", '[""]'])
def test_a_blank_key_in_a_flag_or_the_environment_refuses_the_start(blank):
    with pytest.raises(StartupError, match="--api-key is empty"):
        parse_settings(["--api-key", blank], {"VLLM_API_KEY": "x"})
    with pytest.raises(StartupError, match="VLLM_API_KEY is empty"):
        parse_settings([], {"VLLM_API_KEY": blank})


@pytest.mark.parametrize("name", ["host", "ssl-certfile", "ssl-keyfile"])
def test_no_other_blank_opens_the_server(tmp_path, name):
    with pytest.raises(StartupError, match=f"--{name} is empty"):
        parse(f"--{name}=")
    with pytest.raises(StartupError, match=f"--{name} is empty"):
        from_file(tmp_path, f"{name}:")


@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")]
)
def test_a_config_file_gives_way_to_the_command_line(tmp_path, encoding, newline):
    lines = [
        *("model: m", "port: 1", "max_model_len: 32K", "api-key: 0123", "served-model-name: [é, 1.10]"),
        *("no-enable-prefix-caching: true", "enforce-eager: yes", "trust-remote-code: true", "revision:"),
        *("hf-overrides:", "  rope_scaling: {factor: 4.0}", "tp: 2"),
    ]
    assert from_file(tmp_path, newline.join(lines), "--port 2", encoding) == parse(
        "m --port 2 --max-model-len 32768 --api-key 0123 --served-model-name é 1.10 -tp 2 --enforce-eager "
        '--no-enable-prefix-caching --hf-overrides {"rope_scaling":{"factor":4.0}}'
    )


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("prot: 1", "unknown flag --prot"),
        ("port: 1\nport: 2", "twice.*line 2"),
        ("port: [1, 2]", "--port"),
        ("- port", "must hold lines"),
        ("", "must hold lines"),
        ('port: 1\napi-key: "secret', "line 2"),
        ("enable-lora: true", "LoRA"),
        ("hf-overrides: {when: 2025-01-01, set: !!set {a}}", "--hf-overrides|config.yaml"),
    ],
)
def test_a_bad_config_file_is_refused_without_quoting_it(tmp_path, text, words):
    with pytest.raises(StartupError, match=words) as caught:
        from_file(tmp_path, text)
    assert "secret" not in str(caught.value)


def test_help_lists_every_field(capsys):
    with pytest.raises(SystemExit):
        main(["serve", "--help"])
    listed = capsys.readouterr().out.replace(",", " ").split()
    for section in msgspec.structs.fields(Settings):
        assert all(
            f"--{field.name.replace('_', '-')}" in listed for field in msgspec.structs.fields(section.type)
        )


def test_the_command_reports_mistakes_without_a_traceback(capsys):
    assert main(["serve", "--enable-lora"]) == 1
    assert capsys.readouterr().err.startswith(
        "moeserve: Remove --enable-lora: moeserve does not support LoRA"
    )
    assert main(["bench", "nothing"]) == 2
    assert "bench serve" in capsys.readouterr().err


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_has_help(command, capsys):
    with pytest.raises(SystemExit) as caught:
        sys.exit(main([*command.split(), "--help"]))
    assert caught.value.code == 0 and f"usage: moeserve {command}" in capsys.readouterr().out
