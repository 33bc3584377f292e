"""The routes that tell operators and tools about the server."""

from msgspec import Struct

import moeserve
from moeserve.api.http.call import Call, Text
from moeserve.frontend.errors import Unavailable


class Model(Struct, tag_field="object", tag="model"):
    id: str
    created: int
    owned_by: str
    root: str
    max_model_len: int


class ModelList(Struct, tag_field="object", tag="list"):
    data: list[Model]


class Version(Struct):
    version: str


class CacheReset(Struct):
    success: bool


async def live(call: Call) -> Text:
    """Liveness: 200 from the moment the port opens, and 503 only if the engine has died or stalled."""
    if not call.frontend.alive:
        raise Unavailable("The engine has stopped.")
    return Text()


async def health(call: Call) -> Text:
    """200 while the engine can answer, draining included."""
    call.frontend.check_healthy()
    return Text()


async def ready(call: Call) -> Text:
    """Readiness: 200 while new requests are taken."""
    call.frontend.check_ready()
    return Text()


async def metrics(call: Call) -> Text:
    """Metrics in Prometheus's text format, added up over all API processes."""
    return Text(call.frontend.render_metrics(), "text/plain; version=0.0.4; charset=utf-8")


async def list_models(call: Call) -> ModelList:
    """The names that the model is served under."""
    return ModelList([await retrieve_model(call, name) for name in call.frontend.model_names])


async def retrieve_model(call: Call, model: str) -> Model:
    """One of those names."""
    frontend = call.frontend
    frontend.check_model_name(model)
    root = frontend.settings.model.model
    return Model(model, frontend.started_at, "moeserve", root, frontend.model.max_model_len)


async def version(call: Call) -> Version:
    """The server's version."""
    return Version(moeserve.__version__)


async def reset_prefix_cache(call: Call) -> CacheReset:
    """Forget every cached prefix, on every rank."""
    call.frontend.reset_prefix_cache()
    return CacheReset(success=True)
