import json
from dataclasses import dataclass

import pytest
from tokenizers import Tokenizer, models, pre_tokenizers, processors, trainers

from moeserve_loadtest.cli.main import main
from moeserve_loadtest.workloads.words import COMMON_WORDS


@dataclass
class Outcome:
    status: int
    out: str
    err: str
    runs: list

    @property
    def result(self):
        (run,) = self.runs
        return run


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    """Runs `moeserve bench` in an empty folder."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)

    def run(*words):
        status = main([str(word) for word in words])
        return Outcome(status, *capsys.readouterr(), runs=[])

    return run


@pytest.fixture
def bench(cli, tmp_path):
    """Runs `serve` or `sweep` against a URL, and reads back the result file."""

    def run(url, flags="", *words, command="serve", file="result.json"):
        path = tmp_path / file
        path.unlink(missing_ok=True)
        outcome = cli(command, "--base-url", url, "--result-filename", file, *flags.split(), *words)
        outcome.runs = [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []
        return outcome

    return run


@pytest.fixture(scope="session", params=["byte-level", "sentencepiece"])
def tokenizer_folder(request, tmp_path_factory):
    """A small vocabulary in which many words take several tokens."""
    tokenizer = Tokenizer(models.BPE())
    byte_level = request.param == "byte-level"
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(False) if byte_level else pre_tokenizers.Metaspace()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=1000, special_tokens=["<s>"], initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator([f"{word} {word}" for word in COMMON_WORDS], trainer)
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    folder = tmp_path_factory.mktemp("tokenizer")
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder
