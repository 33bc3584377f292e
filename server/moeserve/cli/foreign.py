"""Flags of vLLM and SGLang that have no field here: each is translated, remarked on, or refused."""

from typing import NamedTuple


class Foreign(NamedTuple):
    takes_value: bool
    reason: str
    harmless: tuple[str, ...] | None  # values that change nothing, all others being refused; None is any


def _unneeded(reason: str, *names: str) -> dict[str, Foreign]:
    """A name that ends in `=` takes a value."""
    return {name.rstrip("="): Foreign(name.endswith("="), reason, None) for name in names}


def _unbuilt(feature: str, *names: str, harmless: tuple[str, ...] = ()) -> dict[str, Foreign]:
    reason = f"moeserve does not support {feature}"
    return {name.rstrip("="): Foreign(name.endswith("="), reason, (*harmless, "false")) for name in names}


FOREIGN_FLAGS = {
    **_unneeded("a checkpoint's own code is never run", "trust-remote-code"),
    **_unneeded("long prompts are always run in chunks", "enable-chunked-prefill", "enable-mixed-chunk"),
    **_unneeded("steps always overlap", "async-scheduling"),
    **_unneeded("tool calls are always parsed", "enable-auto-tool-choice"),
    **_unneeded("reasoning is always parsed", "enable-reasoning"),
    **_unneeded("usage always has its details", "enable-prompt-tokens-details", "enable-cache-report"),
    **_unneeded("request ids are always returned", "enable-request-id-headers"),
    **_unneeded("/metrics is always served", "enable-metrics"),
    **_unneeded("only the language model is loaded", "language-model-only", "limit-mm-per-prompt="),
    **_unneeded("statistics go to /metrics, not to the log", "disable-log-stats"),
    **_unneeded("requests are not logged by default", "disable-log-requests", "disable-uvicorn-access-log"),
    **_unneeded("the model is not compiled", "compilation-config="),
    **_unneeded("graph sizes are chosen for you", "max-cudagraph-capture-size=", "cuda-graph-max-bs="),
    **_unneeded("preempted requests are recomputed", "swap-space="),
    **_unneeded("ranks are always processes of our own", "distributed-executor-backend="),
    **_unneeded("torch.distributed is the only transport", "disable-custom-all-reduce", "all2all-backend="),
    **_unneeded("there is one grammar engine", "guided-decoding-backend=", "grammar-backend="),
    **_unneeded("prefix keys are always SHA-256", "prefix-caching-hash-algo="),
    **_unneeded("tokenizer.json is always used", "tokenizer-mode="),
    **_unbuilt(
        "LoRA adapters", "enable-lora", "lora-modules=", "lora-paths=", "max-loras=", "max-lora-rank="
    ),
    **_unbuilt("moving the cache between servers", "kv-transfer-config=", "kv-events-config="),
    **_unbuilt("offloading to host memory", "cpu-offload-gb=", "kv-offloading-size=", harmless=("0", "0.0")),
    **_unbuilt("pipeline parallelism", "pipeline-parallel-size=", "pp-size=", harmless=("1",)),
    **_unbuilt(
        "context parallelism",
        "decode-context-parallel-size=",
        "prefill-context-parallel-size=",
        harmless=("1",),
    ),
    **_unbuilt("moving experts while serving; see `moeserve place-experts`", "enable-eplb", "eplb-config="),
    **_unbuilt("sleep mode", "enable-sleep-mode"),
    **_unbuilt("tasks other than generation", "task=", "runner=", harmless=("auto", "generate")),
    **_unbuilt("this way to span nodes; use --nnodes and --node-rank", "headless", "data-parallel-address="),
    **_unbuilt("this way to span nodes; use --master-addr and --master-port", "dist-init-addr="),
    **_unbuilt(
        "this spelling; use --data-parallel-size with --enable-expert-parallel", "enable-dp-attention"
    ),
    **_unbuilt("this spelling; use --enable-expert-parallel", "ep-size=", harmless=("1",)),
    **_unbuilt("this spelling; use --speculative-config", "speculative-algorithm="),
    **_unbuilt("this spelling; put `rope_scaling` in --hf-overrides", "rope-scaling="),
}

# Other spellings, beyond those that the fields declare.
ALIASES = {
    "pipeline-parallel-size": ("-pp",),
    "compilation-config": ("-cc", "-O"),
    "tensor-parallel-size": ("--tp",),
    "data-parallel-size": ("--dp-size", "--dp"),
    "tokenizer": ("--tokenizer-path",),
    "block-size": ("--page-size",),
    "gpu-memory-utilization": ("--mem-fraction-static",),
    "enforce-eager": ("--disable-cuda-graph",),
    "hf-overrides": ("--json-model-override-args",),
    "seed": ("--random-seed",),
    "deterministic": ("--enable-deterministic-inference",),
    "no-enable-prefix-caching": ("--disable-radix-cache",),
}
