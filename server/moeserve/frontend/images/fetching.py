"""From an image's URL to its file, without letting a caller reach into the server's network or disk."""

import asyncio
import base64
import contextlib
import io
import ipaddress
import socket
from collections.abc import Callable
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote_to_bytes, urljoin, urlsplit

import aiohttp
import msgspec
from yarl import URL

from moeserve.config.media import MediaSettings
from moeserve.frontend.images.decoding import BadImage

MAX_REDIRECTS = 5
CONNECTIONS = 8  # for one request
_REDIRECTS = 301, 302, 303, 307, 308
_NAT64 = ipaddress.IPv6Network("64:ff9b::/96")
_GLOBAL_UNICAST = ipaddress.IPv6Network("2000::/3")
_NOT_PUBLIC = "has a URL that does not lead to a public address: list its host in --allowed-media-domains"


def read_data_url(url: str) -> bytes:
    header, _, data = url.partition(",")
    try:
        if not header.lower().endswith(";base64"):
            return unquote_to_bytes(data)
        with contextlib.suppress(msgspec.ValidationError):  # many times faster, but it takes no variant
            return msgspec.convert(data, bytes)
        encoded = unquote_to_bytes(data) if "%" in data else data.encode()
        return base64.b64decode(encoded + b"==", altchars=b"-_")  # padding is optional
    except ValueError:
        raise BadImage("is not valid base64") from None


def is_public(text: str) -> bool:
    address = ipaddress.ip_address(text)
    if isinstance(address, ipaddress.IPv6Address):
        if address.ipv4_mapped or address in _NAT64:
            return is_public(str(ipaddress.IPv4Address(address.packed[-4:])))
        if address not in _GLOBAL_UNICAST or address.sixtofour or address.teredo:
            return False
    return address.is_global and not address.is_multicast


class _NotPublic(OSError):
    """As an OSError, it lets a host's other addresses be tried."""


def _public_socket(info: Any) -> socket.socket:
    """This sees the very address that is about to be connected to, however it was spelt or resolved."""
    family, kind, protocol, _, address = info
    if not is_public(address[0]):
        raise _NotPublic
    return socket.socket(family, kind, protocol)


def _as_written(text: str) -> URL:
    """yarl would undo some escapes in the path and query, which breaks a signed URL."""
    url, parts = URL(text), urlsplit(text)
    path, query = (quote(part, safe="%/?:@!$&'()*+,;=[]") for part in (parts.path, parts.query))
    return URL.build(
        scheme=url.scheme, authority=url.raw_authority, path=path, query_string=query, encoded=True
    )


class Fetcher:
    """One request's. Its downloads share a deadline and a limit on their size."""

    def __init__(self, settings: MediaSettings, charge: Callable[[int], None]) -> None:
        """`charge` is told the bytes so far."""
        self._settings, self._charge, self._bytes = settings, charge, 0
        self._most_bytes = int(settings.media_url_max_file_size_mb * 2**20)
        self._hosts = {host.lower().strip("[].") for host in settings.allowed_media_domains}
        self._deadline = asyncio.get_running_loop().time() + settings.media_url_timeout
        self._connections = asyncio.Semaphore(CONNECTIONS)

    async def fetch(self, text: str) -> bytes:
        try:
            async with asyncio.timeout_at(self._deadline), self._connections:
                url = URL(text)
                if url.scheme != "file":
                    return await self._download(_as_written(text))
                file = await asyncio.to_thread(self._read_file, url)
                self._count(len(file))
                return file
        except TimeoutError:
            seconds = self._settings.media_url_timeout
            raise BadImage(f"took more than {seconds:g} s to fetch (--media-url-timeout)") from None
        except aiohttp.ClientConnectorDNSError:
            raise BadImage("has a URL whose host was not found") from None
        except aiohttp.ClientSSLError:
            raise BadImage("has a URL whose host failed the TLS handshake") from None
        except aiohttp.ClientConnectorError as error:
            refused = isinstance(error.os_error, _NotPublic)
            raise BadImage(_NOT_PUBLIC if refused else "has a URL whose host cannot be reached") from None
        except ValueError:
            raise BadImage("has a URL that is not valid") from None
        except (aiohttp.ClientError, OSError):
            raise BadImage("could not be downloaded to its end") from None

    async def _download(self, url: URL) -> bytes:
        connector = aiohttp.TCPConnector(
            resolver=aiohttp.ThreadedResolver(), socket_factory=None if self._hosts else _public_socket
        )
        async with aiohttp.ClientSession(
            connector=connector,
            headers={"Accept-Encoding": "identity", "User-Agent": "moeserve"},
            auto_decompress=False,
        ) as session:
            for _ in range(1 + MAX_REDIRECTS):
                self._check(url)
                async with session.get(url, allow_redirects=False) as response:
                    if response.status not in _REDIRECTS or "Location" not in response.headers:
                        return await self._read_body(response)
                    url = _as_written(urljoin(str(url), response.headers["Location"]))
        raise BadImage(f"has a URL that redirects more than {MAX_REDIRECTS} times")

    def _check(self, url: URL) -> None:
        if url.scheme not in ("http", "https") or not url.host:
            raise BadImage("needs a `data:`, `http:` or `https:` URL")
        if self._hosts and self._hosts.isdisjoint(
            host.rstrip(".") for host in (url.host, url.raw_host or "")
        ):
            raise BadImage("has a URL that leads to a host outside --allowed-media-domains")

    async def _read_body(self, response: aiohttp.ClientResponse) -> bytes:
        if response.status != 200:
            raise BadImage(f"has a URL that answered HTTP {response.status}")
        with io.BytesIO() as body:  # closed at once, since aiohttp keeps a failure's frames in a cycle
            async for piece in response.content.iter_any():
                self._count(len(piece))
                body.write(piece)
            return body.getvalue()

    def _read_file(self, url: URL) -> bytes:
        """Whether a file exists outside those folders is not revealed."""
        allowed = filter(None, self._settings.allowed_local_media_path)
        try:
            folders = [Path(folder).expanduser().resolve() for folder in allowed]
            path = Path(url.path).resolve()
            if url.host not in (None, "localhost") or not any(map(path.is_relative_to, folders)):
                raise BadImage("is a local file outside --allowed-local-media-path")
            if not path.is_file():
                raise FileNotFoundError
            with path.open("rb") as file:
                return file.read(min(path.stat().st_size, self._most_bytes - self._bytes + 1))
        except (OSError, RuntimeError):
            raise BadImage("is a local file that cannot be read") from None

    def _count(self, size: int) -> None:
        self._bytes += size
        if self._bytes > self._most_bytes:
            limit = self._settings.media_url_max_file_size_mb
            raise BadImage(f"takes the request's URLs past {limit:g} MiB (--media-url-max-file-size-mb)")
        self._charge(self._bytes)
