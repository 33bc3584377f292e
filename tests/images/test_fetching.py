"""The rules for URLs. Every server and name here is the test's own, on loopback."""

import asyncio
import base64
import gc
import os
import socket
import tracemalloc
from urllib.parse import quote

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from moeserve.config.media import MediaSettings
from moeserve.frontend.images import fetching
from moeserve.frontend.images.decoding import BadImage
from moeserve.frontend.images.fetching import Fetcher, read_data_url

FILE = bytes(range(256)) * 3 + b"!"
SIGNED = "key=a%2Fb%3A%2C%7E%2b&size=1,2+3"


@pytest.fixture(autouse=True)
def names(monkeypatch):
    """The only resolver. A name with several answers gives the next one each time."""
    answers = {"images.test": ["127.0.0.1"], "other.test": ["127.0.0.1"]}

    def getaddrinfo(host, port, *_, **__):
        if host not in answers:
            raise socket.gaierror(socket.EAI_NONAME, "unknown")
        address = answers[host].pop(0) if len(answers[host]) > 1 else answers[host][0]
        return [(socket.AF_INET, socket.SOCK_STREAM, 6, "", (address, port))]

    monkeypatch.setattr(socket, "getaddrinfo", getaddrinfo)
    return answers


@pytest.fixture
async def site():
    visits = []

    async def answer(request):
        visits.append(request.path)
        match request.path:
            case "/image":
                return web.Response(body=FILE)
            case "/echo":
                return web.Response(text=request.raw_path)
            case "/signed":
                return web.Response(status=302, headers={"Location": f"echo?{SIGNED}"})
            case "/go":
                raise web.HTTPFound(request.query["to"])
            case "/loop":
                raise web.HTTPFound("/loop")
            case "/broken":
                response = web.StreamResponse()
                await response.prepare(request)
                for _ in range(128):
                    await response.write(bytes(2**16))
                request.transport.close()
                return response
            case "/endless" | "/slow":
                response = web.StreamResponse()
                await response.prepare(request)
                while True:
                    await response.write(bytes(2**16 if request.path == "/endless" else 1))
                    await asyncio.sleep(0.01)
        raise web.HTTPNotFound

    app = web.Application()
    app.router.add_get("/{path}", answer)
    async with TestServer(app, host="127.0.0.1") as server:
        server.visits = visits
        yield server


async def fetch(url, **settings):
    return await Fetcher(MediaSettings(**{"media_url_timeout": 60} | settings), lambda _: None).fetch(url)


@pytest.mark.parametrize("host", ["127.0.0.1", "images.test", "[::ffff:127.0.0.1]", "user@images.test"])
async def test_a_private_address_is_never_connected_to(site, host):
    with pytest.raises(BadImage, match="public address"):
        await fetch(f"http://{host}:{site.port}/image")
    assert not site.visits


@pytest.mark.parametrize("host", ["2130706433", "127.1", "0x7f.0.0.1"])
async def test_nor_under_an_old_spelling(site, names, host):
    names[host] = ["127.0.0.1"]
    with pytest.raises(BadImage):
        await fetch(f"http://{host}:{site.port}/image")
    assert not site.visits


async def test_each_redirect_is_checked_at_the_address_that_it_then_has(site, names, monkeypatch):
    monkeypatch.setattr(fetching, "is_public", lambda address: address == "127.0.0.1")
    names["inner.test"] = ["127.0.0.2"]
    start = f"http://images.test:{site.port}/go?to="
    assert await fetch(f"{start}/image") == FILE
    for target in "inner.test", "127.0.0.2":
        with pytest.raises(BadImage, match="public address"):
            await fetch(f"{start}http://{target}:{site.port}/image")
    names["rebinding.test"] = ["127.0.0.1", "127.0.0.2"]
    assert (
        await fetch(f"http://rebinding.test:{site.port}/image") == FILE
    )  # from the address that was checked


async def test_listed_hosts_are_the_only_ones_and_may_be_private(site, tmp_path):
    (tmp_path / "image").write_bytes(FILE)
    listed = {"allowed_media_domains": ("Images.test",), "allowed_local_media_path": (str(tmp_path),)}
    url, other = f"http://images.test:{site.port}", f"http://other.test:{site.port}/image"
    assert await fetch(f"{url}/image", **listed) == FILE
    for path, problem in {
        f"/go?to={other}": "allowed-media-domains",
        f"/go?to={tmp_path.as_uri()}/image": "needs a",
        "/loop": "more than 5 times",
        "/missing": "HTTP 404",
    }.items():
        with pytest.raises(BadImage, match=problem):
            await fetch(url + path, **listed)
    with pytest.raises(BadImage, match="allowed-media-domains"):
        await fetch(other, **listed)
    assert site.visits.count("/image") == 1


async def test_a_signed_url_is_sent_as_it_was_written(site):
    for path, sent in {
        f"/%65cho?{SIGNED}": f"/%65cho?{SIGNED}",
        "/signed": f"/echo?{SIGNED}",
        "/echo?name=é 1#top": "/echo?name=%C3%A9%201",
    }.items():
        url = f"http://images.test:{site.port}{path}"
        assert await fetch(url, allowed_media_domains=("images.test",)) == sent.encode()


async def test_downloads_are_bounded_in_bytes_and_time(site):
    url, listed = f"http://127.0.0.1:{site.port}", {"allowed_media_domains": ("127.0.0.1",)}
    with pytest.raises(BadImage, match="media-url-max-file-size-mb"):
        await fetch(f"{url}/endless", media_url_max_file_size_mb=0.25, **listed)
    with pytest.raises(BadImage, match="media-url-timeout"):
        await fetch(f"{url}/slow", media_url_timeout=0.2, **listed)


async def test_a_broken_download_is_freed_without_the_collector(site):
    gc.disable()
    tracemalloc.start()
    try:
        with pytest.raises(BadImage, match="to its end"):
            await fetch(f"http://images.test:{site.port}/broken", allowed_media_domains=("images.test",))
        held, most = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
        gc.enable()
    assert held < most / 4


@pytest.mark.parametrize(
    "url", ["", "cat.png", "http://", "http://[::1", "ftp://images.test/a", "http://a.test/"]
)
async def test_a_url_that_leads_nowhere_is_refused(url):
    with pytest.raises(BadImage, match="URL"):
        await fetch(url)


async def test_local_files_come_only_from_the_folders_named(tmp_path):
    folder = tmp_path / "open"
    folder.mkdir()
    for path in folder / "a cat.png", tmp_path / "open-not.png":
        path.write_bytes(FILE)
    (folder / "link").symlink_to(tmp_path / "open-not.png")
    os.mkfifo(folder / "pipe")
    allowed, url = {"allowed_local_media_path": (str(folder),)}, folder.as_uri()
    assert await fetch(f"{url}/a%20cat.png", **allowed) == FILE
    for settings in {}, {"allowed_local_media_path": ("",)}:
        with pytest.raises(BadImage, match="allowed-local-media-path"):
            await fetch(f"{url}/a%20cat.png", **settings)
    for outside in "-not.png", "/link", "/../open-not.png", "/%2e%2e/open-not.png", "/../missing":
        with pytest.raises(BadImage, match="allowed-local-media-path"):
            await fetch(url + outside, **allowed)
    for name in "pipe", "missing":
        with pytest.raises(BadImage, match="cannot be read"):
            await fetch(f"{url}/{name}", **allowed)


async def test_a_folder_may_start_at_home_as_in_a_config_file(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "cat.png").write_bytes(FILE)
    assert await fetch((tmp_path / "cat.png").as_uri(), allowed_local_media_path=("~",)) == FILE


def test_data_urls_are_read_however_they_are_written():
    plain = base64.b64encode(FILE).decode()
    wrapped, safe = base64.encodebytes(FILE).decode(), base64.urlsafe_b64encode(FILE).decode()
    for data in plain, plain.rstrip("="), wrapped, safe, quote(plain):
        assert read_data_url(f"data:image/png;base64,{data}") == FILE
    assert read_data_url(f"data:image/png,{quote(FILE)}") == FILE
    with pytest.raises(BadImage, match="base64"):
        read_data_url("data:image/png;base64,AAAAA")
