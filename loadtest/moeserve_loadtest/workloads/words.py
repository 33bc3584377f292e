"""Random text of an exact token count, made of words that are one token each."""

import os
import re
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

from moeserve_loadtest.errors import BenchError

# For want of a tokenizer: words so common that every large vocabulary has a token for each.
COMMON_WORDS = """
about above access account act action add address after age air all also and answer any apply area art
author back bad ball bank bar base bed before best big black block blue board body book bottom box break
build business but buy call can car card care case cat center change check child city class clear click
close code color come company control copy cost count country course cover create current cut dark data date
day dead deep design dog done door down draw drive drop each east edge end enter error event every example
eye face fact fall family fast father feed field file fill final find fire first fish five flag floor flow
follow food foot for force form four frame free friend from front full game get girl give glass goal gold
good great green ground group hand hard head health help here high hold home hot hour house how human image
job join just keep key kind land large last lead learn left letter level life light like line link list live
load local lock long look love low main make man many map mark market match mean mind model money month more
most move music name near need never new next night north note now number off old one only open order other
out over own page paper part party pass path people pick place plan plant play point power press price print
project pull push question quick race rate read real record red report rest right ring road rock room round
rule run safe same save scale school sea search second see send set shape share ship shop short show side
sign simple size sky sleep small soft song sort sound south space speed star start state step stop store
story street strong sun table take talk team test text thing think three time top town track train tree true
turn two type under unit use value view voice wait walk wall watch water way week west what white wide wind
window wood word work world write year
""".split()  # noqa: SIM905
FEWEST_WORDS = 100
WORD = re.compile(r"[A-Za-z][A-Za-z0-9]+")
HUB_ID = re.compile(r"[\w-][\w.-]*/[\w.-]+")


class Words:
    """Writes random prompts, and counts tokens for servers that report none.

    `overhead` is what the server adds to a prompt (a start token, a chat template), and `tokens_per_word`
    is 1 unless its vocabulary is not ours. `calibrate` takes both from the server's own counts.
    """

    def __init__(self, tokenizer: Tokenizer | None) -> None:
        self.tokenizer = tokenizer
        self.overhead = 0
        self.tokens_per_word = 1.0
        own = _single_token_words(tokenizer) if tokenizer else []
        self._words = np.array(own if len(own) >= FEWEST_WORDS else COMMON_WORDS, dtype=object)

    def calibrate(self, short: tuple[int, int], long: tuple[int, int]) -> None:
        """Each argument is a prompt's number of words, and the tokens that the server counted in it."""
        if long[0] > short[0] and long[1] > short[1]:
            self.tokens_per_word = max(1.0, (long[1] - short[1]) / (long[0] - short[0]))
        self.overhead = max(0, round(short[1] - short[0] * self.tokens_per_word))

    def needed_for(self, tokens: int) -> int:
        return max(1, round(tokens / self.tokens_per_word))

    def draw(self, rng: np.random.Generator, count: int) -> list[str]:
        return self.at(rng.integers(len(self._words), size=count))

    def at(self, numbers: np.ndarray) -> list[str]:
        return list(self._words[numbers % len(self._words)].tolist())

    def count(self, text: str) -> int:
        if self.tokenizer is None:
            return len(text.split())
        return len(self.tokenizer.encode(text, add_special_tokens=False))


def load_tokenizer(name: str) -> Tokenizer:
    """From a tokenizer.json, a folder that holds one, or a Hugging Face repository."""
    try:
        path = Path(os.path.expanduser(name))
        if not path.exists() and HUB_ID.fullmatch(name):
            path = _download(name)
        tokenizer = Tokenizer.from_file(str(path / "tokenizer.json" if path.is_dir() else path))
    except Exception as error:  # tokenizers raises nothing more specific
        reason = (str(error).strip().splitlines() or [type(error).__name__])[0].rstrip(".")
        raise BenchError(f"Cannot load a tokenizer.json from '{name}': {reason}.") from error
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def _download(repository: str) -> Path:
    from huggingface_hub import hf_hub_download, try_to_load_from_cache  # slow to import

    cached = try_to_load_from_cache(repository, "tokenizer.json")
    return Path(cached if isinstance(cached, str) else hf_hub_download(repository, "tokenizer.json"))


def _single_token_words(tokenizer: Tokenizer) -> list[str]:
    """Words that cost one token after a space, and also at the start of a text."""
    bare = (token.lstrip("Ġ▁") for token in tokenizer.get_vocab(with_added_tokens=False))
    words = sorted({word for word in bare if WORD.fullmatch(word)})
    twice = tokenizer.encode_batch_fast([f"{word} {word}" for word in words], add_special_tokens=False)
    return [word for word, encoding in zip(words, twice, strict=True) if len(encoding) == 2]
