"""Turns the flags of `serve` and `sweep` into settings and loads."""

import base64
import itertools
import math
import os
from argparse import Namespace
from typing import Any
from urllib.parse import SplitResult, unquote, urlsplit

from msgspec.structs import replace

from moeserve_loadtest.cli.flags import SAMPLING
from moeserve_loadtest.errors import BenchError
from moeserve_loadtest.results.result import LATENCIES
from moeserve_loadtest.settings import (
    GRPC_PORT,
    HTTP_PORT,
    RANDOM_DATASETS,
    Dataset,
    Endpoint,
    Load,
    Pictures,
    Ramp,
    Reporting,
    Settings,
)

CHAT_ROUTE, COMPLETIONS_ROUTE = "/v1/chat/completions", "/v1/completions"
FIRST_LOOK = Load(max_concurrency=8, duration=30)
REPEATED_PREFIX_LEN, REPEATED_PREFIXES = 256, 10
IMAGE_SIZES = {(256, 256): 0.5, (1280, 720): 0.5}
SWEEP_CONCURRENCIES = [1, 2, 4, 8, 16, 32, 64]
SWEEP_WAVES, SWEEP_FEWEST_PROMPTS, SWEEP_SECONDS = 4, 10, 30.0


def read_settings(args: Namespace) -> Settings:
    dataset = _dataset(args)
    backend, endpoint = _endpoint(args, dataset)
    metrics_url = args.metrics_url or (None if endpoint.grpc else f"{endpoint.base_url}/metrics")
    reporting = Reporting(
        label=args.label,
        metadata=dict(args.metadata),
        goodput=dict(args.goodput),
        percentiles=tuple(args.metric_percentiles),
        printed=tuple(name for name in LATENCIES if name in (args.percentile_metrics or LATENCIES)),
        detailed=args.save_detailed,
    )
    return Settings(
        backend,
        endpoint,
        dataset,
        reporting,
        tokenizer=args.tokenizer,
        checkpoint=args.model,
        metrics_url=None if metrics_url == "none" else metrics_url,
        processes=args.processes,
        num_warmups=args.num_warmups,
        ready_timeout=args.ready_check_timeout_sec,
        progress=not args.disable_tqdm,
    )


def read_loads(args: Namespace, dataset: Dataset) -> list[Load]:
    """Every combination of the lengths, rates and concurrencies given."""
    sweep, ramp = args.command == "sweep", _ramp(args)
    search = sweep and args.find_max_rate
    inputs, outputs, rates, limits = (
        list(dict.fromkeys(itertools.chain(*given or [])))
        for given in (args.input_len, args.output_len, args.request_rate, args.max_concurrency)
    )
    if (rates or ramp or search) and dataset.self_timed:
        raise BenchError("A trace sets its own times: pass --no-self-timed to send it at a rate.")
    if ramp and (rates or search):
        raise BenchError("A ramp sets its own rates: leave out --request-rate and --find-max-rate.")
    if search and (not args.goodput or len(rates) > 1 or math.inf in rates):
        raise BenchError(
            "--find-max-rate needs --goodput, and takes one finite --request-rate to start from."
        )
    unpaced = not (rates or limits or ramp or search or dataset.self_timed)
    if sweep and unpaced:
        limits = SWEEP_CONCURRENCIES if max(len(inputs), len(outputs)) < 2 else [1]
    load = Load(args.num_prompts, args.duration, burstiness=args.burstiness, ramp=ramp)
    if not sweep and unpaced and not args.num_prompts and dataset.name in (*RANDOM_DATASETS, "sharegpt"):
        limits, load = (
            [FIRST_LOOK.max_concurrency],
            replace(load, duration=load.duration or FIRST_LOOK.duration),
        )
    axes = (inputs or [None], outputs or [None], rates or [1.0 if search else math.inf], limits or [None])
    loads = [
        replace(load, input_len=input_len, output_len=output_len, request_rate=rate, max_concurrency=limit)
        for input_len, output_len, rate, limit in itertools.product(*axes)
    ]
    return [_sized(load, sweep and not dataset.self_timed, dataset.self_timed) for load in loads]


def _sized(load: Load, sweep: bool, self_timed: bool) -> Load:
    """Left unsaid, the size of a sweep's run follows its load."""
    paced = math.isfinite(load.request_rate) or load.ramp or self_timed
    if load.duration and not (paced or load.max_concurrency or load.num_prompts):
        raise BenchError("--duration needs --max-concurrency, a finite --request-rate or --num-prompts.")
    if not sweep or load.num_prompts or load.duration:
        return load
    if paced:
        return replace(load, duration=SWEEP_SECONDS)
    if load.max_concurrency:
        return replace(load, num_prompts=max(SWEEP_FEWEST_PROMPTS, SWEEP_WAVES * load.max_concurrency))
    return load


def _ramp(args: Namespace) -> Ramp | None:
    start, end = args.ramp_up_start_rps, args.ramp_up_end_rps
    if not (args.ramp_up_strategy or start or end):
        return None
    if not (start and end):
        raise BenchError("A ramp needs both --ramp-up-start-rps and --ramp-up-end-rps.")
    return Ramp(args.ramp_up_strategy or "linear", start, end)


def _dataset(args: Namespace) -> Dataset:
    name = args.dataset_name or ("custom" if args.dataset_path else "random")
    is_random, repeats = name in RANDOM_DATASETS, name == "prefix_repetition"
    if not is_random and not args.dataset_path:
        raise BenchError(f"--dataset-name {name} needs --dataset-path.")
    if is_random and args.dataset_path:
        raise BenchError(
            f"The {name} dataset reads no file: pass --dataset-name custom, sharegpt or timed_trace."
        )
    if not is_random and (args.input_len or args.random_prefix_len or args.random_range_ratio):
        raise BenchError(
            f"The {name} dataset takes its prompts from the file, so input lengths cannot be set."
        )
    if name != "timed_trace" and args.self_timed:
        raise BenchError("--self-timed needs --dataset-name timed_trace.")
    if args.prefix_repetition_num_prefixes and not repeats:
        raise BenchError("--prefix-repetition-num-prefixes needs --dataset-name prefix_repetition.")
    prefix_len, num_prefixes = (REPEATED_PREFIX_LEN, REPEATED_PREFIXES) if repeats else (0, 1)
    return Dataset(
        name=name,
        path=args.dataset_path,
        seed=args.seed,
        shuffle=not args.disable_shuffle,
        fresh=args.fresh_prompts,
        prefix_len=prefix_len if args.random_prefix_len is None else args.random_prefix_len,
        num_prefixes=args.prefix_repetition_num_prefixes or num_prefixes,
        range_ratio=args.random_range_ratio,
        turns=args.multi_turn_num_turns or (0 if args.multi_turn else None),
        turn_input_len=args.per_turn_input_len,
        turn_delay=args.multi_turn_delay_ms / 1000,
        self_timed=name == "timed_trace" and args.self_timed is not False,
        trace_block=args.timed_trace_chunk_hash_size,
        trace_seconds=args.timed_trace_sec_multiplier,
        pictures=_pictures(args, name),
    )


def _pictures(args: Namespace, dataset_name: str) -> Pictures | None:
    if dataset_name != "random-mm":
        if any(value is not None for name, value in vars(args).items() if name.startswith("random_mm_")):
            raise BenchError("The --random-mm flags need --dataset-name random-mm.")
        return None
    base = 1 if args.random_mm_base_items_per_request is None else args.random_mm_base_items_per_request
    spread = base * (args.random_mm_num_mm_items_range_ratio or 0)
    most = math.ceil(base + spread)
    limit = (args.random_mm_limit_mm_per_prompt or {}).get("image", most)
    if type(limit) is not int or limit < math.floor(base - spread):
        raise BenchError("--random-mm-limit-mm-per-prompt must allow the fewest images that a turn may have.")
    sizes = args.random_mm_bucket_config or IMAGE_SIZES
    return Pictures(tuple(sizes), tuple(sizes.values()), math.floor(base - spread), min(most, limit))


def _endpoint(args: Namespace, dataset: Dataset) -> tuple[str, Endpoint]:
    """The URL may be the server's root, its /v1 or a whole route, and may imply the backend."""
    url = _url(args)
    path, route = url.path.rstrip("/"), args.endpoint and "/" + args.endpoint.lstrip("/")
    for known in (CHAT_ROUTE, COMPLETIONS_ROUTE):
        if path.endswith(known):
            path, route = path.removesuffix(known), route or known
    if path.endswith("/v1") and route and not route.startswith("/v1/"):
        route = "/v1" + route
    implies_chat = route.endswith("/chat/completions") if route else dataset.pictures is not None
    implied = "grpc" if url.scheme.startswith("grpc") else "openai"
    backend = args.backend or implied + "-chat" * (implies_chat and (implied == "openai" or not route))
    grpc, chat = backend.startswith("grpc"), backend.endswith("-chat")
    if url.scheme.startswith("grpc") and not grpc:
        raise BenchError(f"--backend {backend} needs an http:// or https:// URL.")
    if dataset.pictures and not chat:
        raise BenchError("Images need --backend openai-chat or grpc-chat.")
    endpoint = Endpoint(
        base_url=f"{url.scheme}://{url.netloc.rpartition('@')[2]}{path.removesuffix('/v1')}",
        grpc=grpc,
        chat=chat,
        route=route or (CHAT_ROUTE if chat else COMPLETIONS_ROUTE),
        model=args.served_model_name or args.model or "",
        headers=_authorization(args, url) | dict(args.header),
        body=_body(args, dataset, chat and not grpc),
        insecure=args.insecure,
        timeout=args.request_timeout,
    )
    return backend, endpoint


def _url(args: Namespace) -> SplitResult:
    scheme, port = ("grpc", GRPC_PORT) if (args.backend or "").startswith("grpc") else ("http", HTTP_PORT)
    host = f"[{args.host}]" if args.host.count(":") > 1 and "[" not in args.host else args.host
    text = (args.base_url or f"{host}:{args.port or port}").strip()
    try:
        url = urlsplit(text if "://" in text else f"{scheme}://{text}")
        valid = url.scheme in ("http", "https", "grpc", "grpcs") and url.hostname and url.port != 0
    except ValueError:
        valid = False
    if not valid:
        raise BenchError(f"'{text}' is not a server's URL, such as http://localhost:8000.")
    return url


def _authorization(args: Namespace, url: SplitResult) -> dict[str, str]:
    if url.username and not args.api_key:
        login = unquote(f"{url.username}:{url.password or ''}").encode()
        return {"authorization": f"Basic {base64.b64encode(login).decode()}"}
    key = (args.api_key or os.environ.get("OPENAI_API_KEY", "")).strip()
    if not (key.isascii() and key.isprintable()):
        raise BenchError("The API key holds a character that a header cannot carry.")
    return {"authorization": f"Bearer {key}"} if key else {}


def _body(args: Namespace, dataset: Dataset, http_chat: bool) -> dict[str, Any]:
    body = {name: value for name in SAMPLING if (value := getattr(args, name)) is not None}
    if http_chat and "logprobs" in body:
        body |= {"logprobs": True, "top_logprobs": body["logprobs"]}
    if args.ignore_eos or (args.ignore_eos is None and dataset.name in (*RANDOM_DATASETS, "timed_trace")):
        body["ignore_eos"] = True
    return body | args.extra_body
