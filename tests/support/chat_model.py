"""A small tokenizer with every family's markers, and a model that picks any token its grammar allows."""

import json

import numpy as np
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, trainers

from moeserve.config.api import ChatSettings, Limits
from moeserve.frontend.chat.chat_format import ChatFormat
from moeserve.frontend.tokenizer import Tokenizer as ServedTokenizer

EOS = "<|im_end|>"
SPECIAL = [
    *(EOS, "<|im_start|>", "<｜begin▁of▁sentence｜>", "<｜end▁of▁sentence｜>", "<|tool_call|>"),
    *("<|python_start|>", "<|python_end|>", "<|tool_calls_section_begin|>", "<|tool_calls_section_end|>"),
    *("<|tool_call_begin|>", "<|tool_call_argument_begin|>", "<|tool_call_end|>"),
]
ADDED = [
    *("<think>", "</think>", "<tool_call>", "</tool_call>", "｜DSML｜", "<｜User｜>", "<｜Assistant｜>"),
    *("<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"),
    *(f"<｜tool▁{name}｜>" for name in ("calls▁begin", "calls▁end", "call▁begin", "call▁end", "sep")),
]
_CORPUS = [
    '{"name": "weather", "arguments": {"city": "Paris", "days": [1, 20], "ok": true, "no": null}}\n\n',
    '<function=weather>\n<parameter=city>\nRome\n</parameter>\n</function>\n invoke name="x" string="false">',
    "The answer is in the tool calls, and the model will think about them.\n\n",
]
_CLOSERS = ["</think>", "</parameter>", "</｜DSML｜parameter>", "</｜DSML｜ parameter>", "</arg_value>"]

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n"
    "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% elif enable_thinking %}<think>\n{% endif %}"
    "{% endif %}"
)


def write_chat_model(folder, template=CHATML):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=380, initial_alphabet=alphabet, max_token_length=5, show_progress=False
    )
    tokenizer.train_from_iterator([*_CORPUS, *["\n\n"] * 20], trainer)
    tokenizer.add_special_tokens(SPECIAL)
    tokenizer.add_tokens([AddedToken(text, normalized=False) for text in ADDED])
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"bos_token": {"__type": "AddedToken", "content": SPECIAL[2]}, "eos_token": EOS}
    (folder / "tokenizer_config.json").write_text(json.dumps({**config, "chat_template": template}))
    return folder


def chat_format(folder, model_type="", limits=None, **settings):
    return ChatFormat(ServedTokenizer(folder), model_type, ChatSettings(**settings), limits or Limits())


def allowed_tokens(mask):
    return np.flatnonzero(np.unpackbits(mask.view(np.uint8), bitorder="little"))


def babble(compiler, sampling, tokenizer, seed):
    """A reply's tokens without the last, or None if it did not finish. It likes to close things."""
    random = np.random.default_rng(seed)
    texts = [tokenizer.token_bytes[i] for i in range(tokenizer.backend.get_vocab_size())]
    weights = np.array([40.0 if set(text) & set(b'"]}<,') else 1.0 for text in texts])
    matcher, reply, planned = compiler.compile(sampling), [], []
    while len(reply) < sampling.max_tokens:
        [mask] = matcher.bitmasks()
        allowed = np.arange(len(texts)) if mask is None else allowed_tokens(mask)
        if len(allowed) > 200 and not planned and random.random() < 0.4:  # free text ends only at a marker
            planned = tokenizer.encode(str(random.choice(_CLOSERS)), False)
        if not planned or planned[0] not in allowed:
            planned = [int(random.choice(allowed, p=weights[allowed] / weights[allowed].sum()))]
        token = planned.pop(0)
        if token in sampling.stop_token_ids:
            return reply
        reply.append(token)
        matcher.advance([token])
    return None
