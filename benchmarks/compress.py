"""Quantises a model with llm-compressor, as Red Hat's published checkpoints are, for benchmarks/accuracy.py.

Run it in an environment of its own, with llmcompressor installed.
"""

import argparse
from pathlib import Path

import torch
from datasets import Dataset
from llmcompressor import oneshot
from llmcompressor.modifiers.quantization import QuantizationModifier
from llmcompressor.utils.dev import load_context
from transformers import AutoModelForCausalLM, AutoTokenizer

CALIBRATION_SAMPLES = 2
SAMPLE_TOKENS = 256


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scheme", help="one of llm-compressor's, such as FP8_BLOCK or NVFP4")
    parser.add_argument("calibration_text", type=Path)
    parser.add_argument("output", type=Path)
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    options = parser.parse_args()

    calibrates = options.scheme in ("NVFP4", "FP8")
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    with load_context(load_mtp=False):
        # Calibrating in BF16 takes hours on a CPU that has no instructions for it.
        model = AutoModelForCausalLM.from_pretrained(
            options.model, dtype=torch.float32 if calibrates else "auto"
        )
    tokens = tokenizer(options.calibration_text.read_text(encoding="utf-8")[:100_000])["input_ids"]
    samples = [tokens[i * SAMPLE_TOKENS : (i + 1) * SAMPLE_TOKENS] for i in range(CALIBRATION_SAMPLES)]
    unquantized = ["lm_head", "re:.*router.*", "re:.*mlp.gate$"]
    oneshot(
        model=model,
        processor=tokenizer,
        recipe=QuantizationModifier(targets="Linear", scheme=options.scheme, ignore=unquantized),
        dataset=Dataset.from_dict(
            {"input_ids": samples, "attention_mask": [[1] * SAMPLE_TOKENS] * len(samples)}
        ),
        num_calibration_samples=len(samples),
        pipeline="basic" if calibrates else "datafree",
    )
    model.save_pretrained(options.output)
    tokenizer.save_pretrained(options.output)


if __name__ == "__main__":
    main()
