import pytest

from moeserve.config import ApiSettings, Settings
from moeserve.frontend.errors import Unavailable
from moeserve.frontend.service import Frontend
from tests.support.scripted_api import ScriptedEngine, write_text_files


async def test_no_api_process_is_ready_before_all_are(tmp_path):
    """They share a port, so the request after a good probe may reach any of them."""
    engine, folder = ScriptedEngine(), write_text_files(tmp_path)
    engine.loaded.set()
    settings = Settings(api=ApiSettings(api_server_count=2))
    first, second = (Frontend(settings, engine, tmp_path, index) for index in range(2))

    await first.load(folder, folder)
    assert not first.ready
    with pytest.raises(Unavailable, match="still loading"):
        first.check_healthy()
    await second.load(folder, folder)
    assert first.ready and second.ready
