"""What nodes derive from the API keys, so that neither those nor the sockets' key is ever sent."""

import hashlib
import hmac
from collections.abc import Sequence

import msgspec
from zmq.utils import z85

NONCE_BYTES = 32


class NodeKeys:
    def __init__(self, api_keys: Sequence[str]) -> None:
        # scrypt makes it slow to guess a key from a proof that was overheard.
        keys = msgspec.json.encode(sorted(set(api_keys)))
        self._root = hashlib.scrypt(keys, salt=b"moeserve nodes", n=2**14, r=8, p=1)

    def proof(self, nonce: bytes) -> bytes:
        return hmac.digest(self._root, b"join " + nonce, "sha256")

    def curve_secret(self, nonce: bytes) -> bytes:
        return z85.encode(hmac.digest(self._root, b"curve " + nonce, "sha256"))
