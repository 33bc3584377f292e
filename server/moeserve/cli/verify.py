"""`moeserve verify`: its command line, its text, and its verdict."""

import argparse
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from pydoc_data.topics import topics

import msgspec
import torch
from msgspec.structs import replace
from rich.console import Console
from rich.progress import Progress as ProgressBars
from tokenizers import Tokenizer

from moeserve.checkpoint.hub import Progress, fetch_metadata, fetch_weights
from moeserve.checkpoint.shards import has_weights
from moeserve.checkpoint.vocabulary import with_tokenizer_json
from moeserve.cli.flags import parse_settings
from moeserve.config import Settings
from moeserve.engine.startup.hardware import choose_target, forced_kernels
from moeserve.errors import StartupError
from moeserve.loader.model_loader import ModelLoader
from moeserve.verify.compare import Comparison, LayerError, Quality, compare, float32_logprobs
from moeserve.verify.oracle import NoOracleError, transformers_logprobs
from moeserve.verify.runs import DECODES
from moeserve_files import read_text
from moeserve_kernels.core.selection import NoKernelError, Selector
from moeserve_kernels.core.target import Target

# On a GPU, past the 2,048 tokens from which sparse attention has to choose.
TOKENS = {"cuda": 2560, "cpu": 256}
FEWEST_TOKENS = 2 * DECODES
# Chapters of Python's language reference, which comes with the interpreter.
CHAPTERS = ("objects", "execmodel", "types", "specialnames")
# On that text a trained model is far below this, and one whose maths is wrong is far above.
WORST_PERPLEXITY = 100
# The served kernels' KL divergence may be this many times the references', plus a little for chance.
DIVERGENCE_RATIO, SPARE_DIVERGENCE = 3, 1e-3
FLOAT32_DIVERGENCE = 1e-4  # between two float32 implementations


class VerifyReport(msgspec.Struct, kw_only=True):
    version: int = 1
    model: str
    tokens: int
    kernels: dict[str, list[str]]  # for each operation, those that served
    comparison: Comparison
    worst_layer: LayerError
    transformers: Quality | str  # against our float32 on the weights as stored, or why it did not run
    faults: list[str] = []


def main(argv: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="moeserve verify",
        usage="%(prog)s [MODEL] [--text FILE] [--tokens N] [--json] [flags of `moeserve serve`]",
        description="Check the served kernels against the plain references, on a checkpoint's own weights. "
        "It holds one layer at a time, on one device. The exit status is 1 if it finds a fault.",
        allow_abbrev=False,
    )
    parser.add_argument("--text", metavar="FILE", type=Path, help="default: from Python's language reference")
    parser.add_argument("--tokens", metavar="N", type=int, help="default: 2560 on a GPU, 256 on a CPU")
    parser.add_argument("--no-transformers", action="store_true", help="do not compare with transformers")
    parser.add_argument("--json", action="store_true", help="print JSON, with every layer's errors")
    options, serve_flags = parser.parse_known_args(argv)
    settings = parse_settings(serve_flags, other_flags=vars(options))
    with ProgressBars(console=Console(stderr=True), transient=True, disable=not sys.stderr.isatty()) as bars:
        task = bars.add_task("Starting", total=None)

        def progress(label: str, done: int, total: int) -> None:
            bars.update(task, description=label, completed=done, total=total)

        try:
            report = _verify(settings, options, progress)
        except NoKernelError as error:
            raise StartupError(str(error)) from None
        except torch.OutOfMemoryError:
            raise StartupError("The GPU has no room for one layer: free it, or lower --tokens.") from None
    print(msgspec.json.format(msgspec.json.encode(report)).decode() if options.json else _text(report))
    return 1 if report.faults else 0


def _verify(settings: Settings, options: argparse.Namespace, progress: Progress) -> VerifyReport:
    model, wanted = settings.model, settings.runner.device
    if wanted == "cuda" and not torch.cuda.is_available():
        raise StartupError("--device cuda was given, but torch finds no GPU.")
    device = torch.device("cuda" if wanted != "cpu" and torch.cuda.is_available() else "cpu")
    settings = replace(settings, runner=replace(settings.runner, speculative_config=None))
    loader, trained = ModelLoader.of(settings), model.load_format != "dummy"
    count = TOKENS[device.type] if options.tokens is None else options.tokens
    text = _token_ids(settings, loader, options.text)[: max(min(count, loader.max_length), 0) + 1]
    if len(text) <= FEWEST_TOKENS:
        raise StartupError(
            f"It takes more than {FEWEST_TOKENS} tokens: see --text, --tokens, --max-model-len."
        )
    if trained and not has_weights(loader.folder):
        loader.check_split(1, 1)
        fetch_weights(model.model, model.revision, model.download_dir, progress)
    settings = replace(settings, model=replace(model, model=str(loader.folder), max_model_len=len(text) - 1))
    selector = Selector(choose_target(settings, loader.folder, device), forced_kernels(settings))
    comparison = compare(ModelLoader.of(settings), selector, text, progress)
    kernels: dict[str, set[str]] = {}
    for choice in selector.choices.values():
        kernels.setdefault(choice.operation, set()).add(choice.kernel.name)
    progress("transformers", 0, 1)
    report = VerifyReport(
        model=model.model,
        tokens=len(text) - 1,
        kernels={operation: sorted(names) for operation, names in kernels.items()},
        comparison=comparison,
        worst_layer=max(comparison.layers, key=lambda layer: layer.excess),
        transformers="--no-transformers was given"
        if options.no_transformers
        else _against_transformers(settings, selector.target, text),
    )
    return replace(report, faults=list(_faults(report, selector, knows_text=trained and not options.text)))


def _token_ids(settings: Settings, loader: ModelLoader, path: Path | None) -> list[int]:
    try:
        text = read_text(path.expanduser()) if path else "\n".join(topics[name] for name in CHAPTERS)
    except (OSError, ValueError) as error:
        raise StartupError(f"Cannot read {path} as text: {getattr(error, 'strerror', error)}.") from None
    text, model = text.replace("\r\n", "\n")[: 2**20], settings.model
    if model.load_format == "dummy":
        return [byte % loader.config.vocab_size for byte in text.encode()]
    folder = fetch_metadata(model.tokenizer, None, model.download_dir) if model.tokenizer else loader.folder
    with tempfile.TemporaryDirectory() as scratch:
        file = with_tokenizer_json(folder, Path(scratch)) / "tokenizer.json"
        try:
            tokenizer = Tokenizer.from_str(read_text(file))
        except Exception as error:  # the library raises nothing narrower
            raise StartupError(f"Cannot load the tokenizer in {folder}: {error}.") from None
    tokenizer.no_truncation()
    ids: list[int] = tokenizer.encode(text).ids
    if max(ids, default=0) >= loader.config.vocab_size:
        raise StartupError(f"The tokenizer in {folder} has more tokens than the model.")
    return ids


def _against_transformers(settings: Settings, target: Target, text: list[int]) -> Quality | str:
    if settings.model.hf_overrides:
        return "it would not see --hf-overrides"
    stored = ModelLoader(replace(settings.model, quantization=None))
    if stored.catalog is None:
        return "there are no weight files"
    try:
        theirs = transformers_logprobs(stored.catalog, stored.quantization, text[:-1])
    except NoOracleError as error:
        return str(error)
    return Quality.of(theirs, float32_logprobs(stored, target, text[:-1]), text[1:])


def _faults(report: VerifyReport, selector: Selector, knows_text: bool) -> Iterator[str]:
    """Written so that a NaN is a fault."""
    comparison, worst = report.comparison, report.worst_layer
    if faulty := [layer for layer in comparison.layers if not layer.excess <= 1]:
        others = len({layer.layer for layer in faulty}) - 1
        yield f"{_name(worst)} strays too far from its reference" + f", and so do {others} more" * bool(
            others
        )
    allowed = DIVERGENCE_RATIO * comparison.references.kl_divergence + SPARE_DIVERGENCE
    if not comparison.served.kl_divergence <= allowed:
        yield f"the served kernels' KL divergence is above {allowed:.2g}"
    if knows_text and not comparison.float32.perplexity <= WORST_PERPLEXITY:
        yield "even in float32 the model cannot predict English, so its weights or its maths are wrong"
    if (
        isinstance(report.transformers, Quality)
        and not report.transformers.kl_divergence <= FLOAT32_DIVERGENCE
    ):
        yield "in float32 the model differs from transformers'"
    for choice in selector.choices.values():
        for name, reason in choice.failed.items():
            yield f"the {name} kernel for {choice.operation} failed its self-check, so another ran: {reason}"


def _name(layer: LayerError) -> str:
    return f"layer {layer.layer}'s {layer.part} ({layer.phase})"


def _text(report: VerifyReport) -> str:
    def row(name: str, scores: Quality) -> str:
        return (
            f"  {name:36}{scores.perplexity:10.3f}{scores.kl_divergence:15.2e}{scores.top1_agreement:17.1%}"
        )

    comparison, worst, theirs = report.comparison, report.worst_layer, report.transformers
    lines = [
        f"{report.model}, on {report.tokens:,} tokens",
        "Kernels: " + "; ".join(f"{name}: {', '.join(used)}" for name, used in report.kernels.items()),
        "",
        f"  {'':36}{'Perplexity':>10}{'KL divergence':>15}{'Top-1 agreement':>17}",
        f"  {'References in float32':36}{comparison.float32.perplexity:10.3f}",
        row("References in the served formats", comparison.references),
        row("Served kernels", comparison.served),
        row("transformers, on the stored weights", theirs)
        if isinstance(theirs, Quality)
        else f"  Not compared with transformers: {theirs}.",
        "",
        f"Worst layer: {_name(worst)}, with an error of {worst.error:.2%} and {worst.stray_rows} stray rows. "
        f"Its reference has {worst.reference_error:.2%} and {worst.reference_stray_rows}.",
        f"FAILED: {'; '.join(report.faults)}." if report.faults else "PASSED",
    ]
    return "\n".join(lines)
