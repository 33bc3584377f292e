"""`kv_transfer_params`, which a router carries from a prefill worker's reply to a decode worker."""

from typing import Annotated, Any, NamedTuple

import msgspec

from moeserve.config.kv import KvSettings
from moeserve.frontend.errors import InvalidRequest
from moeserve.frontend.request import GenerationRequest
from moeserve.ipc.protocol import Ticket

FIELD = "kv_transfer_params"

_Text = Annotated[str, msgspec.Meta(max_length=255, pattern=r"\A[ -~]*\Z")]


class _Params(msgspec.Struct):
    """vLLM's names, since some routers relay no others."""

    do_remote_decode: bool | None = None
    do_remote_prefill: bool | None = None
    remote_host: _Text | None = None
    remote_port: Annotated[int, msgspec.Meta(ge=1, le=65535)] | None = None
    remote_request_id: _Text | None = None


class Handover(NamedTuple):
    lends: bool = False
    ticket: Ticket | None = None


def read_handover(request: GenerationRequest, settings: KvSettings) -> Handover:
    if not request.kv_transfer_params:
        return Handover()
    if not settings.nixl:
        raise InvalidRequest("needs a server started with --kv-transfer-config and NixlConnector", FIELD)
    try:
        params = msgspec.convert(request.kv_transfer_params, _Params)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise InvalidRequest(str(error), FIELD) from None
    ticket = None
    if params.do_remote_prefill and params.remote_host and params.remote_port:
        ticket = Ticket(params.remote_host, params.remote_port, params.remote_request_id or "")
    return Handover(bool(params.do_remote_decode), ticket)


def write_ticket(ticket: Ticket | None) -> dict[str, Any]:
    """Routers expect an object even when the prompt was too short to leave a page."""
    if ticket is None:
        return {"do_remote_decode": False, "do_remote_prefill": False}
    return msgspec.structs.asdict(_Params(False, True, ticket.host, ticket.port, ticket.secret))
