"""Measures what quantisation costs: perplexity, KL divergence and top-1 agreement against a BF16 model.

    python -m benchmarks.accuracy TEXT fp8 nvfp4 path/to/quantised/checkpoint

A GPU runs the kernels that would serve. A CPU runs their torch references, which round activations as
the GPU's kernels do and the CPU's own kernels do not.
"""

import argparse
import math
from collections.abc import Iterator
from pathlib import Path

import torch
from tokenizers import Tokenizer
from torch import Tensor

from moeserve.checkpoint.hub import fetch_metadata
from moeserve.checkpoint.quantization import WHILE_LOADING
from moeserve.config.model import DEFAULT_MODEL, ModelSettings
from moeserve.loader.model_loader import load_model
from moeserve_kernels.core.selection import Selector
from moeserve_kernels.core.target import Target
from tests.support.checkpoints import forward_logprobs

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
PRODUCTS = ("linear", "mlp", "experts")


def read_windows(model: str, text: Path, count: int, length: int) -> Tensor:
    """[count, length + 1] token ids, evenly spread over the text."""
    tokenizer = Tokenizer.from_file(str(fetch_metadata(model) / "tokenizer.json"))
    tokens = tokenizer.encode(text.read_text(encoding="utf-8-sig"), add_special_tokens=False).ids
    stride = len(tokens) // count
    if stride <= length:
        raise SystemExit(f"{text} has {len(tokens)} tokens, too few for {count} windows of {length}.")
    return torch.tensor([tokens[i * stride : i * stride + length + 1] for i in range(count)])


def logprobs(model: str, quantization: str | None, windows: Tensor) -> Iterator[Tensor]:
    """Each window's [length, vocabulary] predictions."""
    settings = ModelSettings(model, quantization=quantization, max_model_len=windows.shape[1])
    forced = dict.fromkeys(PRODUCTS, "reference") if DEVICE == "cpu" else {}
    loaded = load_model(settings, Selector(Target.detect(DEVICE), forced))
    return (forward_logprobs(loaded, window[:-1].tolist(), DEVICE) for window in windows)


def table_row(name: str, windows: Tensor, baseline: list[Tensor], predictions: Iterator[Tensor]) -> str:
    measures = []
    for window, expected, actual in zip(windows, baseline, predictions, strict=True):
        targets = window[1:, None]
        loss, baseline_loss = -actual.gather(1, targets)[:, 0], -expected.gather(1, targets)[:, 0]
        divergence = (expected.exp() * (expected - actual)).sum(dim=1)
        agrees = actual.argmax(dim=1) == expected.argmax(dim=1)
        measures.append(torch.stack((loss, loss - baseline_loss, divergence, agrees.float())))
    by_token = torch.cat(measures, dim=1).double()
    loss, excess, divergence, agreement = by_token.mean(dim=1).tolist()
    standard_error = float(by_token[1].std()) / math.sqrt(by_token.shape[1])
    rise = f"{math.expm1(excess):+.2%} ± {standard_error * math.exp(excess):.2%}"
    return f"| {name} | {math.exp(loss):.3f} | {rise} | {divergence:.4f} | {agreement:.1%} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("text", type=Path)
    parser.add_argument("variants", nargs="+", help="values of --quantization, or quantised checkpoints")
    parser.add_argument("--model", default=DEFAULT_MODEL, help="the unquantised model")
    parser.add_argument("--windows", type=int, default=3)
    parser.add_argument("--length", type=int, default=1024, help="tokens in a window")
    options = parser.parse_args()

    windows = read_windows(options.model, options.text, options.windows, options.length)
    baseline = list(logprobs(options.model, None, windows))
    print("| Weights | Perplexity | Rise | KL divergence | Top-1 agreement |\n|---|---|---|---|---|")
    print(table_row("BF16", windows, baseline, iter(baseline)), flush=True)
    for variant in options.variants:
        model, flag = (options.model, variant) if variant in WHILE_LOADING else (variant, None)
        print(table_row(variant, windows, baseline, logprobs(model, flag, windows)), flush=True)


if __name__ == "__main__":
    main()
