"""Where the API listens, how it renders chats, and what it refuses."""

from typing import Annotated

from moeserve.config.section import Section, flag


class ApiSettings(Section):
    host: Annotated[str, flag("the address to listen on")] = "127.0.0.1"
    port: Annotated[int, flag("the HTTP port", ge=0, le=65535)] = 8000
    grpc_port: Annotated[int, flag("the gRPC port", ge=0, le=65535)] = 50051
    served_model_name: Annotated[tuple[str, ...], flag("the names that requests may use")] = ()
    api_key: Annotated[tuple[str, ...], flag("keys that callers must present")] = ()
    ssl_keyfile: Annotated[str | None, flag("the TLS key for both ports")] = None
    ssl_certfile: Annotated[str | None, flag("the TLS certificate for both ports")] = None
    api_server_count: Annotated[int, flag("API processes that share the ports", ge=1)] = 1
    shutdown_timeout: Annotated[float, flag("seconds that SIGTERM gives open requests", ge=0)] = 45


class ChatSettings(Section):
    chat_template: Annotated[str | None, flag("a Jinja file or string to use instead")] = None
    reasoning_parser: Annotated[str | None, flag("overrides the checkpoint's reasoning markers")] = None
    tool_call_parser: Annotated[str | None, flag("overrides the checkpoint's tool-call dialect")] = None


class Limits(Section):
    max_logprobs: Annotated[int, flag("the most alternatives reported for a token", ge=0)] = 128
