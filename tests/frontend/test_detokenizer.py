import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import decoders, models, normalizers, pre_tokenizers

from moeserve.frontend.output.detokenizer import Detokenizer, StopStrings
from moeserve.frontend.tokenizer import TokenBytes
from tests.support.scripted_api import TOKENIZER, VOCAB_SIZE

quick = settings(max_examples=200, deadline=None, derandomize=True)


def words():
    tokenizer = tokenizers.Tokenizer(models.WordLevel({word: i for i, word in enumerate("abc𠮷")}, "a"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return tokenizer


def sentencepiece():
    pieces = ["▁", "a", "b", "▁a", *(f"<0x{byte:02X}>" for byte in range(256))]
    model = models.BPE({piece: i for i, piece in enumerate(pieces)}, [("▁", "a")], byte_fallback=True)
    tokenizer = tokenizers.Tokenizer(model)
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
    tokenizer.decoder = decoders.Sequence(steps)
    return tokenizer


def stream(backend, token_ids):
    detokenizer = Detokenizer(TokenBytes(backend), frozenset())
    return "".join(map(detokenizer.push, token_ids)) + detokenizer.flush()


@quick
@given(st.lists(st.integers(0, VOCAB_SIZE - 1)))
def test_any_bytes_decode_as_the_library_decodes_them(token_ids):
    assert stream(TOKENIZER, token_ids) == TOKENIZER.decode(token_ids, skip_special_tokens=False)


@pytest.mark.parametrize("backend", [TOKENIZER, words(), sentencepiece()], ids=["bytes", "words", "pieces"])
@settings(quick, max_examples=60)
@given(text=st.text("ab c𠮷🦉é\n"))
def test_a_reply_continues_its_prompt(backend, text):
    prompt, reply = backend.encode("b").ids, backend.encode(text).ids
    assert backend.decode(prompt) + stream(backend, reply) == backend.decode(prompt + reply)


@quick
@given(
    pieces=st.lists(st.text("ab🦉", max_size=4)),
    stops=st.lists(st.text("ab🦉", min_size=1, max_size=4), min_size=1, max_size=3),
    include=st.booleans(),
)
def test_stop_strings_do_not_depend_on_the_cuts(pieces, stops, include):
    text, expected, expected_match = "".join(pieces), "".join(pieces), None
    for end in range(len(text) + 1):
        if ending := [stop for stop in stops if text[:end].endswith(stop)]:
            expected_match = max(ending, key=len)
            expected = text[: end if include else end - len(expected_match)]
            break

    cutter, sent = StopStrings(stops, include), ""
    for piece in pieces:
        if cutter.matched is None:
            sent += cutter.push(piece)
    assert (sent + cutter.flush(), cutter.matched) == (expected, expected_match)


def test_only_a_possible_start_of_a_stop_string_is_held():
    cutter = StopStrings(["END!"], include_match=False)
    assert [cutter.push(piece) for piece in ("an E", "ND", "ING")] == ["an ", "", "ENDING"]
