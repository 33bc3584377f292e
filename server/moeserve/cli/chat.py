"""`moeserve chat`: a conversation with a running server, in the terminal."""

import argparse
import asyncio
import base64
import contextlib
import io
import json
import mimetypes
import os
import re
import sys
from collections.abc import AsyncIterator, Sequence
from pathlib import Path
from typing import Any

import aiohttp

from moeserve.errors import StartupError

DIM, PLAIN = "\x1b[2m", "\x1b[0m"
CONNECT_SECONDS = 10
CUT_OFF = "The connection closed before the reply was complete."
# A model's reply must not be able to steer the terminal.
CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


class Refused(Exception):
    """The server answered with an error, or an image could not be read."""


class Conversation:
    def __init__(self, options: argparse.Namespace) -> None:
        url = options.url if "://" in options.url else f"http://{options.url}"
        self.url = url.rstrip("/").removesuffix("/v1") + "/v1"
        self._headers = {"Authorization": f"Bearer {options.api_key}"} if options.api_key else {}
        self._model = options.model_name
        self._max_tokens = options.max_tokens
        self._opening = (
            [{"role": "system", "content": options.system_prompt}] if options.system_prompt else []
        )
        self._history: list[dict[str, Any]] = []
        self._images: list[dict[str, Any]] = []  # for the next message

    def clear(self) -> None:
        self._history, self._images = [], []

    def attach(self, name: str) -> None:
        """A URL is left to the server. A path may be quoted or escaped, as a dragged file's is."""
        url = name
        if not re.match(r"(https?|file)://|data:", name):
            path = Path(os.path.expanduser(name))
            if not path.exists():
                path = Path(os.path.expanduser(re.sub(r"\\(.)", r"\1", name.strip("'\""))))
            try:
                data = base64.b64encode(path.read_bytes()).decode()
            except OSError as error:
                raise Refused(f"{path} cannot be read: {error.strerror}.") from None
            url = f"data:{mimetypes.guess_type(path)[0] or 'image/png'};base64,{data}"
        self._images.append({"type": "image_url", "image_url": {"url": url}})

    async def find_model(self) -> str:
        if not self._model:
            async with self._request("GET", "/models") as response:
                self._model = (await response.json())["data"][0]["id"]
        return self._model

    async def ask(self, text: str) -> None:
        """Print the reply as it comes. A turn that fails or is interrupted stays out of the history."""
        images, self._images = self._images, []
        question = {"role": "user", "content": [*images, {"type": "text", "text": text}] if images else text}
        messages = [*self._opening, *self._history, question]
        body = {"model": self._model, "messages": messages, "stream": True, "max_tokens": self._max_tokens}
        answer, finish = "", None
        async with self._request("POST", "/chat/completions", body) as response:
            async for choice in _choices(response):
                delta, finish = choice["delta"], choice.get("finish_reason") or finish
                _show(delta.get("reasoning") or delta.get("reasoning_content") or "", is_thought=True)
                _show(delta.get("content") or "", is_thought=False)
                answer += delta.get("content") or ""
        print()
        if finish is None:
            raise Refused(CUT_OFF)
        if finish == "length":
            print("moeserve: The reply reached --max-tokens or the end of the context.", file=sys.stderr)
        self._history += [question, {"role": "assistant", "content": answer}]

    @contextlib.asynccontextmanager
    async def _request(
        self, method: str, path: str, body: Any = None
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        timeout = aiohttp.ClientTimeout(sock_connect=CONNECT_SECONDS)
        try:
            async with aiohttp.request(
                method, self.url + path, json=body, headers=self._headers, timeout=timeout
            ) as response:
                if response.status != 200:
                    message = _error_message(await response.text(errors="replace"))
                    raise Refused(f"{message} (HTTP {response.status})")
                yield response
        except aiohttp.ClientPayloadError:
            raise Refused(CUT_OFF) from None
        except (aiohttp.ContentTypeError, json.JSONDecodeError, LookupError, TypeError):
            raise Refused(f"{self.url} does not answer as a chat server does: check --url.") from None
        except (aiohttp.ClientError, ValueError) as error:
            raise Refused(f"No answer from {self.url}; is `moeserve serve` running? ({error})") from error


def main(argv: Sequence[str]) -> int:
    options = _parse(argv)
    conversation = Conversation(options)
    try:
        for image in options.image:
            conversation.attach(image)
        model = asyncio.run(conversation.find_model())
        if options.quick is not None:
            asyncio.run(conversation.ask(options.quick))
            return 0
    except Refused as error:
        raise StartupError(str(error)) from None
    print(
        f"Chatting with {model}. /image FILE attaches one, /clear starts afresh, Ctrl-C stops a reply, "
        "Ctrl-D leaves.",
        file=sys.stderr,
    )
    all_answered = _converse(conversation)
    return 0 if all_answered or sys.stdin.isatty() else 1


def _parse(argv: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="moeserve chat", description="Talk to a running server.")
    parser.add_argument("--url", default="http://127.0.0.1:8000/v1", help="default: %(default)s")
    parser.add_argument("--model-name", "--model", help="default: the first that the server lists")
    parser.add_argument(
        "--api-key",
        default=os.environ.get("VLLM_API_KEY") or os.environ.get("OPENAI_API_KEY"),
        help="default: $VLLM_API_KEY, then $OPENAI_API_KEY",
    )
    parser.add_argument("--system-prompt", help="a system message to begin with")
    parser.add_argument("--max-tokens", type=int, help="the longest reply")
    parser.add_argument(
        "--image", action="append", default=[], metavar="FILE", help="a file or URL for the first message"
    )
    parser.add_argument("-q", "--quick", metavar="MESSAGE", help="send one message, print the reply and exit")
    return parser.parse_args(argv)


def _converse(conversation: Conversation) -> bool:
    """Whether every turn got its answer."""
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401  (gives input() editing and history)
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(errors="replace")
    all_answered = True
    while True:
        try:
            text = input("> " if sys.stdin.isatty() else "").strip()
        except EOFError:
            return all_answered
        if text == "/clear":
            conversation.clear()
        elif text:
            try:
                if text.split()[0] == "/image":
                    conversation.attach(text.removeprefix("/image").strip())
                else:
                    asyncio.run(conversation.ask(text))
            except KeyboardInterrupt:
                print()
            except Refused as error:
                all_answered = False
                print(f"moeserve: {error}", file=sys.stderr)


async def _choices(response: aiohttp.ClientResponse) -> AsyncIterator[dict[str, Any]]:
    async for line in response.content:
        if line.startswith(b"data: {"):
            chunk = json.loads(line.removeprefix(b"data: "))
            if "error" in chunk:
                raise Refused(_error_message(json.dumps(chunk)))
            for choice in chunk["choices"]:
                yield choice


def _error_message(body: str) -> str:
    try:
        message = str(json.loads(body)["error"]["message"])
    except (ValueError, LookupError, TypeError):
        message = body[:200]
    return CONTROL_CHARACTERS.sub("", message)


def _show(text: str, is_thought: bool) -> None:
    """Thoughts go to standard error, so that a pipe gets only the answer."""
    text = CONTROL_CHARACTERS.sub("", text)
    stream = sys.stderr if is_thought else sys.stdout
    if text:
        print(
            f"{DIM}{text}{PLAIN}" if is_thought and stream.isatty() else text, end="", file=stream, flush=True
        )
