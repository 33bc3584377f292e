"""A path that starts like a home folder, but is none, gets the same error as any other wrong path."""

from pathlib import Path

import pytest

from moeserve.checkpoint.hub import fetch_weights
from moeserve.cli.config_file import read_config_file
from moeserve.errors import StartupError
from moeserve_loadtest.errors import BenchError
from moeserve_loadtest.textfiles import read_text
from moeserve_loadtest.workloads.words import load_tokenizer

TYPO = "~no-such-user/file"


@pytest.mark.parametrize(
    ("read", "cause"),
    [
        (read_config_file, "No such file"),
        (fetch_weights, "neither a folder"),
        (lambda name: read_text(Path(name)), "No such file"),
        (load_tokenizer, "No such file"),
    ],
)
def test_a_mistyped_tilde_is_named(read, cause):
    with pytest.raises((StartupError, BenchError), match=f"{TYPO}.*{cause}"):
        read(TYPO)
