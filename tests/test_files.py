import resource
import stat

import pytest

from moeserve_files import read_json, read_text, write_atomic

TEXT = "key: Grüße, 你好 🙂\r\n"


@pytest.mark.parametrize("mark", ["", "\ufeff"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_every_unicode_encoding_gives_the_same_text(tmp_path, encoding, mark):
    (tmp_path / "file").write_bytes((mark + TEXT).encode(encoding))
    assert read_text(tmp_path / "file") == TEXT


def test_a_legacy_encoding_is_not_guessed(tmp_path):
    (tmp_path / "file").write_bytes("Grüße".encode("cp1252"))
    with pytest.raises(UnicodeDecodeError):
        read_text(tmp_path / "file")


def test_a_repeated_key_is_named_with_its_place(tmp_path):
    (tmp_path / "file").write_text('{"layers": {"a": 1, "a": 2}}')
    with pytest.raises(ValueError, match="'a' is given 2 times in 'layers'"):
        read_json(tmp_path / "file")


def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path):
    path = tmp_path / "file"
    path.write_bytes(b"old")
    most = 2**24  # it binds pytest's own files too
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (most, limits[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            write_atomic(path, bytes(most + 1), backup=True)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"old"]


def test_backups_are_numbered_and_skip_unchanged_content(tmp_path):
    kept = [write_atomic(tmp_path / "file", data, backup=True) for data in (b"a", b"b", b"b", b"c")]
    assert [path and path.name for path in kept] == [None, "file.~1~", None, "file.~2~"]
    assert [file.read_bytes() for file in sorted(tmp_path.iterdir())] == [b"c", b"a", b"b"]


def test_a_link_and_the_permissions_survive(tmp_path):
    (tmp_path / "file").touch(0o600)
    (tmp_path / "link").symlink_to("file")
    write_atomic(tmp_path / "link", b"new")
    assert (tmp_path / "file").read_bytes() == b"new"
    assert stat.S_IMODE((tmp_path / "file").stat().st_mode) == 0o600
