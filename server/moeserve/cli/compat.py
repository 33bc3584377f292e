"""Turns the flags of vLLM and SGLang into ours, by the table in compat.toml."""

import json
import re
import tomllib
from importlib.resources import files
from typing import Any, Literal, NamedTuple

from moeserve.cli.values import read_value
from moeserve.cli.words import Arity, Line
from moeserve.config.runner import DSPARK_BLOCK, MOST_DRAFTS

TABLE = tomllib.loads(files("moeserve.cli").joinpath("compat.toml").read_text())
# What SGLang drafts when it is not told.
SGLANG_STEPS, SGLANG_NGRAM_WINDOW = 3, 12


class Foreign(NamedTuple):
    result: Literal["translated", "always", "ignored", "refused"]
    reason: str
    arity: Arity
    harmless: tuple[str, ...]


def _foreign_flags() -> dict[str, Foreign]:
    groups: list[tuple[Any, str, str]] = [("translated", "", TABLE["translated"])]
    for result in ("always", "ignored", "refused"):
        groups += [(result, reason, words) for reason, words in TABLE[result].items()]
    flags = {}
    for result, reason, words in groups:
        for word in words.split():
            name, equals, harmless = word.rstrip("+").partition("=")
            arity: Arity = "one" if equals else "several" if word.endswith("+") else "switch"
            flags[name] = Foreign(result, reason, arity, tuple(harmless.split(",")) if harmless else ())
    return flags


FOREIGN_FLAGS = _foreign_flags()
SPELLINGS = {
    word if word.startswith("-") else f"--{word}": name
    for name, words in TABLE["spellings"].items()
    for word in words.split()
}


def translate(line: Line) -> None:
    """Leave only our own flags and values in `line`."""
    _lift_keys(line)
    _sglang_layout(line)
    _nodes(line)
    _drafts(line)
    _judge(line)
    for name, replacements in TABLE["values"].items():
        for pattern, ours in replacements.items():
            if name in line.given and re.fullmatch(pattern, str(line.given[name]).lower()):
                theirs = f"{line.spelling(name)} {line.given.pop(name)}"
                line.remarks.append(f"{theirs} is taken as {ours or 'the default'}.")
                line.given |= {name: ours} if ours else {}


def _lift_keys(line: Line) -> None:
    """Take the keys that the table lists out of their JSON flags, to be judged as flags of their own."""
    paths = {name: name for name in FOREIGN_FLAGS} | {flag[2:]: name for flag, name in SPELLINGS.items()}
    for name in [name for name in line.given if any(path.startswith(f"{name}.") for path in paths)]:
        kept = {}
        for key, value in line.read_object(name).items():
            if (target := paths.get(f"{name}.{key}")) is None:
                kept[key] = value
            elif value not in (None, ""):
                line.given.setdefault(target, value)
        if name in line.given:
            line.given[name] = json.dumps(kept)


def _judge(line: Line) -> None:
    by_reason: dict[tuple[bool, str], list[str]] = {}
    for name in [name for name in line.given if name in FOREIGN_FLAGS]:
        value, foreign = line.given.pop(name), FOREIGN_FLAGS[name]
        if foreign.result != "refused":
            by_reason.setdefault((False, foreign.reason), []).append(line.spelling(name))
        elif value is False or str(value).lower() in foreign.harmless:
            line.remarks.append(f"{line.spelling(name)} changes nothing with this value.")
        else:
            by_reason.setdefault((True, foreign.reason), []).append(line.spelling(name))
    for (refused, reason), flags in by_reason.items():
        if refused:
            line.problems.append(f"Remove {', '.join(flags)}: moeserve does not support {reason}.")
        else:
            line.remarks.append(f"{', '.join(flags)} change{'s' * (len(flags) == 1)} nothing: {reason}.")


def _count(line: Line, name: str, default: int, least: int = 1) -> int:
    """Takes a foreign flag out of the line. One of ours stays, and any mistake in it is reported later."""
    if name not in line.given:
        return default
    is_foreign = name in FOREIGN_FLAGS
    given = line.given.pop(name) if is_foreign else line.given[name]
    try:
        if (value := int(read_value(given, int))) >= least:
            return value
    except ValueError:
        pass
    if is_foreign:
        line.problems.append(f"{line.spelling(name)} must be a whole number, at least {least}.")
    return default


def _sglang_layout(line: Line) -> None:
    """SGLang's --tp counts all the GPUs of a replica, and its DP attention divides them into groups."""
    given = line.given
    gpus, replicas = _count(line, "tensor-parallel-size", 1), _count(line, "data-parallel-size", 1)
    groups = _count(line, "attn-dp-size", 1)
    if given.pop("enable-dp-attention", False) and groups == 1:
        groups, replicas = replicas, 1
    shards_experts = _count(line, "ep-size", 1) > 1
    shards_experts |= given.pop("moe-a2a-backend", "none") != "none"
    if groups > 1 and (gpus % groups or replicas > 1):
        line.problems.append(
            f"DP attention cannot make {groups} groups of {replicas} × {gpus} GPUs: "
            "write -dp GROUPS -tp GPUS_IN_EACH -ep."
        )
    elif groups > 1:
        given |= {"data-parallel-size": groups, "tensor-parallel-size": gpus // groups}
        given["enable-expert-parallel"] = True
        line.remarks.append(f"DP attention is taken as -dp {groups} -tp {gpus // groups} -ep.")
        for name in ("max-num-seqs", "max-num-batched-tokens"):  # SGLang's are totals over the groups
            if line.spelling(name) != f"--{name}" and (total := _count(line, name, 0)):
                given[name] = max(total // groups, 1)
    elif shards_experts:
        given["enable-expert-parallel"] = True
        line.remarks.append(f"Expert parallelism is taken as -ep, over all {gpus * replicas} GPUs.")
    elif replicas > 1 and line.spelling("data-parallel-size") in ("--dp", "--dp-size"):
        given.setdefault("enable-expert-parallel", False)


def _nodes(line: Line) -> None:
    """vLLM counts data-parallel ranks where we count nodes, and SGLang joins the address and the port."""
    given = line.given
    if (address := given.pop("dist-init-addr", None)) is not None:
        if match := re.fullmatch(r"(?:tcp://)?\[?(.+?)\]?:(\d+)", str(address)):
            given["master-addr"], given["master-port"] = match.groups()
        else:
            line.problems.append(f"{line.spelling('dist-init-addr')} must be HOST:PORT.")
    headless = given.pop("headless", False)
    if headless and given.get("api-server-count") == "0":  # vLLM's count for a node without an API
        del given["api-server-count"]
    if "data-parallel-start-rank" in given and not headless:  # as vLLM reads it
        given.setdefault("data-parallel-hybrid-lb", True)
    ranks = _count(line, "data-parallel-size", 1)
    local = _count(line, "data-parallel-size-local", ranks)
    start = _count(line, "data-parallel-start-rank", 0, least=0)
    if ranks % local or start % local or start >= ranks:
        line.problems.append(
            "Every node must have as many ranks as the others: --data-parallel-size-local must divide "
            "--data-parallel-size, and --data-parallel-start-rank must be a multiple of it below that."
        )
        return
    if local < ranks:
        given.setdefault("nnodes", ranks // local)
        given.setdefault("node-rank", start // local)
    if headless and not _count(line, "node-rank", 0, least=0):
        line.problems.append("Node 0 serves the API: remove --headless, or give this node its rank.")
    if headless and given.get("data-parallel-hybrid-lb"):
        line.problems.append("Under --data-parallel-hybrid-lb every node serves the API: remove --headless.")


def _drafts(line: Line) -> None:
    """SGLang's EAGLE is the checkpoint's own head, unless a model is named. Its window counts the root."""
    given = line.given
    algorithm = str(given.pop("speculative-algorithm", "none")).lower()
    model = given.pop("speculative-draft-model-path", None)
    steps, window = _count(line, "speculative-num-steps", 0), _count(line, "speculative-num-draft-tokens", 0)
    block, width = _count(line, "speculative-dspark-block-size", 0), _count(line, "speculative-eagle-topk", 1)
    if algorithm != "none":
        if "speculative-config" in given:
            line.problems.append("Give --speculative-algorithm or --speculative-config, not both.")
        method = "mtp" if algorithm in ("eagle", "nextn") else algorithm
        if method == "mtp":
            drafts = steps or (window - 1 if window else SGLANG_STEPS)
        elif method == "ngram":
            drafts = min((window or SGLANG_NGRAM_WINDOW) - 1, MOST_DRAFTS)
        else:
            drafts = block or (window - 1 if window else DSPARK_BLOCK)
        config = {"method": method, "num_speculative_tokens": drafts}
        line.remarks.append(
            f"--speculative-algorithm is taken as --speculative-config '{json.dumps(config)}'"
            + ", one chain in place of a tree" * (width > 1)
            + "."
        )
        given["speculative-config"] = json.dumps(config | {"model": model})
    draft_model = line.read_object("speculative-config").get("model")
    if draft_model and draft_model == given.get("model"):
        line.set_key("speculative-config.model", None)
