"""Flags of vLLM and SGLang that have no field here: each is translated, remarked on, or refused."""

import re
from typing import Any, Literal, NamedTuple

from moeserve.errors import StartupError


class Foreign(NamedTuple):
    values: Literal["none", "one", "several"]
    reason: str
    harmless: tuple[str, ...] | None  # values that change nothing, all others being refused; None is any


def _flags(names: str, reason: str, harmless: tuple[str, ...] | None) -> dict[str, Foreign]:
    """A name that ends in `=` takes a value, and one that ends in `+` takes several."""
    counts: dict[str, Literal["one", "several"]] = {"=": "one", "+": "several"}
    return {
        name.rstrip("=+"): Foreign(counts.get(name[-1], "none"), reason, harmless) for name in names.split()
    }


def _unneeded(reason: str, names: str) -> dict[str, Foreign]:
    return _flags(names, reason, None)


def _unbuilt(feature: str, names: str, *harmless: str) -> dict[str, Foreign]:
    return _flags(names, f"moeserve does not support {feature}", (*harmless, "false"))


FOREIGN_FLAGS = {
    **_unneeded("a checkpoint's own code is never run", "trust-remote-code code-revision= model-impl="),
    **_unneeded("long prompts are always run in chunks", "enable-chunked-prefill enable-mixed-chunk"),
    **_unneeded("steps always overlap", "async-scheduling num-scheduler-steps= disable-overlap-schedule"),
    **_unneeded(
        "the scheduler has no such setting",
        "max-num-partial-prefills= max-long-partial-prefills= schedule-conservativeness= enable-dbo",
    ),
    **_unneeded("each step's tokens are sent at once", "stream-interval="),
    **_unneeded("tool calls are always parsed", "enable-auto-tool-choice"),
    **_unneeded("reasoning is always parsed", "enable-reasoning"),
    **_unneeded("templates always get a message's text whole", "chat-template-content-format="),
    **_unneeded("usage always has its details", "enable-prompt-tokens-details enable-cache-report"),
    **_unneeded("request ids are always returned", "enable-request-id-headers"),
    **_unneeded("/metrics is always served", "enable-metrics enable-server-load-tracking"),
    **_unneeded("/tokenizer_info is always served", "enable-tokenizer-info-endpoint"),
    **_unneeded("there are no documentation pages", "disable-fastapi-docs"),
    **_unneeded(
        "only the language model is loaded",
        "language-model-only limit-mm-per-prompt= skip-mm-profiling mm-encoder-tp-mode= "
        "mm-processor-cache-type= mm-processor-cache-gb= mm-processor-kwargs= media-io-kwargs=",
    ),
    **_unneeded("statistics go to /metrics, not to the log", "disable-log-stats decode-log-interval="),
    **_unneeded(
        "requests are not logged by default, and their text never is",
        "disable-log-requests disable-uvicorn-access-log disable-access-log-for-endpoints= max-log-len=",
    ),
    **_unneeded(
        "the model is not compiled",
        "compilation-config= optimization-level= enable-torch-compile torch-compile-max-bs=",
    ),
    **_unneeded(
        "graph sizes are chosen for you",
        "max-cudagraph-capture-size= cudagraph-capture-sizes+ cuda-graph-sizes+ max-seq-len-to-capture= "
        "cuda-graph-max-bs= cuda-graph-bs+",
    ),
    **_unneeded(
        "kernels are chosen and warmed up at the start",
        "attention-config= kernel-config= enable-flashinfer-autotune disable-cascade-attn "
        "moe-runner-backend= skip-server-warmup",
    ),
    **_unneeded("there is one loader", "safetensors-load-strategy= model-loader-extra-config="),
    **_unneeded(
        "there is one cache manager",
        "disable-hybrid-kv-cache-manager mamba-cache-mode= prefix-caching-hash-algo=",
    ),
    **_unneeded("preempted requests are recomputed", "swap-space= preemption-mode="),
    **_unneeded(
        "ranks and the API are always processes of our own",
        "distributed-executor-backend= disable-frontend-multiprocessing",
    ),
    **_unneeded("ranks are spread evenly over --nnodes", "data-parallel-size-local="),
    **_unneeded(
        "torch.distributed is the only transport",
        "disable-custom-all-reduce all2all-backend= moe-a2a-backend=",
    ),
    **_unneeded(
        "there is one grammar engine", "structured-outputs-config= guided-decoding-backend= grammar-backend="
    ),
    **_unneeded("the tokenizer and the prompt format come from the checkpoint", "tokenizer-mode="),
    **_unbuilt("LoRA adapters", "enable-lora lora-modules+ lora-paths+ max-loras= max-lora-rank="),
    **_unbuilt("moving the cache between servers", "kv-transfer-config= kv-events-config="),
    **_unbuilt("offloading to host memory", "cpu-offload-gb= kv-offloading-size=", "0", "0.0"),
    **_unbuilt("calibrating the cache's scales", "calculate-kv-scales"),
    **_unbuilt("pipeline parallelism", "pipeline-parallel-size= pp-size=", "1"),
    **_unbuilt("context parallelism", "decode-context-parallel-size= prefill-context-parallel-size=", "1"),
    **_unbuilt("moving experts while serving; see `moeserve place-experts`", "enable-eplb eplb-config="),
    **_unbuilt("sleep mode", "enable-sleep-mode"),
    **_unbuilt("plug-ins", "middleware= tool-parser-plugin= reasoning-parser-plugin= logits-processors+"),
    **_unbuilt("client certificates", "ssl-ca-certs= ssl-cert-reqs=", "0"),
    **_unbuilt("tasks other than generation", "task= runner=", "auto", "generate"),
    **_unbuilt("configs other than Hugging Face's", "config-format=", "auto", "hf"),
    **_unbuilt("replies in another role", "response-role=", "assistant"),
    **_unbuilt("hiding tools from the prompt", "exclude-tools-when-tool-choice-none"),
    **_unbuilt(
        "this for all requests; each can ask for it", "enable-force-include-usage return-tokens-as-token-ids"
    ),
    **_unbuilt("gRPC in place of HTTP; both are always served, gRPC on --grpc-port", "grpc"),
    **_unbuilt("a token on the command line; set HF_TOKEN", "hf-token="),
    **_unbuilt("a tokenizer's own revision; give --tokenizer a folder", "tokenizer-revision=", "main"),
    **_unbuilt("this way to span nodes; use --nnodes and --node-rank", "headless data-parallel-address="),
    **_unbuilt("this way to span nodes; use --master-addr and --master-port", "dist-init-addr="),
    **_unbuilt(
        "this spelling; use --data-parallel-size with --enable-expert-parallel", "enable-dp-attention"
    ),
    **_unbuilt("this spelling; use --enable-expert-parallel", "ep-size=", "1"),
    **_unbuilt("this spelling; use --speculative-config", "speculative-algorithm="),
    **_unbuilt("this spelling; use --kv-cache-memory-bytes", "max-total-tokens="),
    **_unbuilt("this spelling; put `rope_scaling` in --hf-overrides", "rope-scaling="),
}

# For a flag of ours: their values, as a pattern, and ours that serves in their place.
_THEIR_KERNELS = r"(flash|trtllm|cutlass|deep_?gemm|triton_|torch_).*|fa\d|marlin|nsa|xformers"
_FOREIGN_VALUES = {
    "dtype": {"bf16": "bfloat16", "float|fp32": "float32"},
    "kv-cache-dtype": {"bfloat16|bf16": "auto", "fp8_ds_mla": "fp8"},
    "load-format": {"fastsafetensors|instanttensor|runai_streamer": "safetensors"},
    "attention-backend": {_THEIR_KERNELS: "auto"},
    "moe-backend": {_THEIR_KERNELS: "auto"},
    "log-level": {"trace": "debug"},
    "tool-call-parser": {
        "qwen|qwen25": "hermes",
        **{f"deepseekv{version}": f"deepseek_v{version}" for version in (3, 31, 32, 4)},
    },
    "reasoning-parser": {
        "qwen3-thinking": "qwen3",
        **{f"deepseek-{version}": f"deepseek_{version}" for version in ("r1", "v3", "v4")},
    },
}

# Spellings beyond those that the fields declare, with the abbreviations that vLLM's users write most.
ALIASES = {
    "pipeline-parallel-size": ("-pp",),
    "compilation-config": ("-cc", "-O"),
    "speculative-config": ("-sc",),
    "nnodes": ("-n",),
    "node-rank": ("-r",),
    "ep-size": ("--ep", "--expert-parallel-size"),
    "kv-cache-memory-bytes": ("--kv-cache-memory",),
    "enable-log-requests": ("--log-requests",),
    "tensor-parallel-size": ("--tp", "--tensor-parallel"),
    "data-parallel-size": ("--dp-size", "--dp", "--data-parallel"),
    "tokenizer": ("--tokenizer-path",),
    "block-size": ("--page-size",),
    "gpu-memory-utilization": ("--mem-fraction-static", "--gpu-memory-util"),
    "enforce-eager": ("--disable-cuda-graph",),
    "hf-overrides": ("--json-model-override-args",),
    "seed": ("--random-seed",),
    "deterministic": ("--enable-deterministic-inference",),
    "no-enable-prefix-caching": ("--disable-radix-cache",),
}


def translate(given: dict[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """Our own flags and values alone, and a remark on each that was not. Raises StartupError."""
    ours, remarks = {}, []
    for name, value in given.items():
        if name in FOREIGN_FLAGS:
            remarks.append(_judge(name, value))
            continue
        ours[name] = value
        for pattern, replacement in _FOREIGN_VALUES.get(name, {}).items():
            if re.fullmatch(pattern, str(value).lower()):
                ours[name] = replacement
                remarks.append(f"--{name} {value} is taken as {replacement}.")
    return ours, remarks


def _judge(name: str, value: Any) -> str:
    foreign = FOREIGN_FLAGS[name]
    if foreign.harmless is None:
        return f"--{name} changes nothing: {foreign.reason}."
    if str(value).lower() in foreign.harmless:
        return f"--{name} {value} changes nothing."
    raise StartupError(f"Remove --{name}: {foreign.reason}.")
