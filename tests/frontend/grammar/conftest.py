import pytest

from moeserve.engine.structured_output.compiler import GrammarCompiler
from moeserve.frontend.tokenizer import Tokenizer
from tests.support.chat_model import write_chat_model


@pytest.fixture(scope="session")
def tokenizer(tmp_path_factory):
    return Tokenizer(write_chat_model(tmp_path_factory.mktemp("model")))


@pytest.fixture(scope="session")
def compiler(tokenizer):
    return GrammarCompiler(tokenizer.folder / "tokenizer.json", tokenizer.backend.get_vocab_size())
