import anthropic
import httpx
import openai
import pytest

from tests.support.scripted_api import serving


@pytest.fixture
async def server():
    async with serving() as server:
        yield server
        assert not server.engine.running


@pytest.fixture
def engine(server):
    return server.engine


@pytest.fixture
async def http(server):
    async with httpx.AsyncClient(base_url=server.url, timeout=60, verify=False) as client:
        yield client


@pytest.fixture
async def sdk(server):
    """It checks every reply against the SDK's own types."""
    options = {
        "base_url": f"{server.url}/v1",
        "api_key": "none",
        "max_retries": 0,
        "_strict_response_validation": True,
    }
    async with openai.AsyncOpenAI(**options) as client:
        yield client


@pytest.fixture
async def claude(server):
    options = {
        "base_url": server.url,
        "api_key": "none",
        "max_retries": 0,
        "_strict_response_validation": True,
    }
    async with anthropic.AsyncAnthropic(**options) as client:
        yield client
