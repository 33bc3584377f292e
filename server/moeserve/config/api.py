"""Where the API listens, how it renders chats, and what it refuses."""

from typing import Annotated, Any

from moeserve.config.section import Section, flag


class ApiSettings(Section, frozen=True):
    host: Annotated[str, flag("the address to listen on")] = "127.0.0.1"
    port: Annotated[int, flag("the HTTP port", ge=0, le=65535)] = 8000
    grpc_port: Annotated[int, flag("the gRPC port", ge=0, le=65535)] = 50051
    served_model_name: Annotated[tuple[str, ...], flag("the names that requests may use")] = ()
    api_key: Annotated[tuple[str, ...], flag("keys that callers must present")] = ()
    ssl_keyfile: Annotated[str | None, flag("the TLS key for both ports")] = None
    ssl_certfile: Annotated[str | None, flag("the TLS certificate for both ports")] = None
    root_path: Annotated[str, flag("the path prefix under which a proxy publishes the routes")] = ""
    allowed_origins: Annotated[
        tuple[str, ...], flag("web origins that may call the API; all others get 403")
    ] = ()
    allowed_methods: Annotated[tuple[str, ...], flag("methods that those origins may use")] = ("*",)
    allowed_headers: Annotated[tuple[str, ...], flag("headers that those origins may send")] = ("*",)
    allow_credentials: Annotated[bool, flag("let those origins send cookies")] = False
    api_server_count: Annotated[int, flag("API processes that share the ports", ge=1)] = 1
    shutdown_timeout: Annotated[float, flag("seconds that SIGTERM gives open requests", ge=0)] = 45
    enable_log_requests: Annotated[bool, flag("log a line for each finished request, without its text")] = (
        False
    )
    otlp_traces_endpoint: Annotated[str | None, flag("where to send a trace span for each request")] = None


class ChatSettings(Section, frozen=True):
    chat_template: Annotated[str | None, flag("a Jinja file or string to use instead")] = None
    default_chat_template_kwargs: Annotated[dict[str, Any], flag("JSON variables for the chat template")] = {}
    reasoning_parser: Annotated[str | None, flag("overrides the checkpoint's reasoning markers")] = None
    tool_call_parser: Annotated[str | None, flag("overrides the checkpoint's tool-call dialect")] = None
    generation_config: Annotated[
        str, flag("sampling defaults: `auto` is the checkpoint's, `vllm` is none, or else a folder")
    ] = "auto"
    override_generation_config: Annotated[dict[str, Any], flag("JSON laid over those defaults")] = {}


class Limits(Section, frozen=True):
    max_request_bytes: Annotated[int, flag("the largest HTTP body or gRPC message", ge=1)] = 32 * 2**20
    max_total_request_bytes: Annotated[
        int, flag("the most that open HTTP and gRPC requests may hold together", ge=1)
    ] = 2**30
    max_total_image_bytes: Annotated[
        int, flag("the most that open requests' resized images may take together", ge=1)
    ] = 2**34
    max_header_seconds: Annotated[
        float, flag("the longest that a request's headers may take to arrive", gt=0)
    ] = 30
    max_upload_seconds: Annotated[float, flag("the longest that its body or message may take", gt=0)] = 300
    max_json_depth: Annotated[int, flag("the deepest nesting in a request", ge=8, le=256)] = 128
    max_json_items: Annotated[int, flag("the most strings, lists and objects in a request", ge=1)] = 2**20
    max_tokenize_chars: Annotated[int, flag("the longest text that is only tokenised", ge=1)] = 2**22
    max_chars_per_token: Annotated[
        int, flag("the most characters in a prompt for each token of the context", ge=1)
    ] = 16
    max_messages: Annotated[int, flag("the most messages in a chat", ge=1)] = 16_384
    max_tools: Annotated[int, flag("the most tools in a chat", ge=0)] = 512
    max_stop_strings: Annotated[int, flag("the most stop strings in a request", ge=0)] = 64
    max_stop_string_bytes: Annotated[int, flag("the longest stop string", ge=1)] = 1024
    max_listed_tokens: Annotated[int, flag("the most ids in `logit_bias` or `stop_token_ids`", ge=0)] = 1024
    max_n: Annotated[int, flag("the most choices for a prompt", ge=1)] = 256
    max_prompts: Annotated[int, flag("the most prompts in a request", ge=1)] = 2048
    max_choices: Annotated[int, flag("the most choices in a request: prompts times `n`", ge=1)] = 4096
    max_logprobs: Annotated[int, flag("the most alternatives reported for a token", ge=0)] = 128
    max_prompt_logprobs: Annotated[int, flag("the most prompt logprobs in a reply", ge=0)] = 2**22
    max_schema_bytes: Annotated[int, flag("the largest schema, regex or grammar", ge=1)] = 2**20
    max_schema_depth: Annotated[int, flag("the deepest nesting in a schema", ge=1)] = 64
    max_total_grammar_bytes: Annotated[
        int, flag("the most that a grammar's size times the choices may be", ge=1)
    ] = 2**26
    max_grammar_seconds: Annotated[float, flag("the longest that a grammar may take to compile", gt=0)] = 10
    max_num_queued_reqs: Annotated[int, flag("the most sequences waiting or running", ge=1)] = 8192
    max_num_queued_tokens: Annotated[
        int, flag("the most prompt tokens of sequences that have no reply yet", ge=1)
    ] = 2**26
    max_unread_bytes: Annotated[int, flag("output held for a stream that is not being read", ge=1)] = 2**24
    max_reply_bytes: Annotated[int, flag("output held for a reply that is not streamed", ge=1)] = 2**30
    max_total_reply_bytes: Annotated[int, flag("output held for all replies together", ge=1)] = 2**33
    max_stored_response_bytes: Annotated[
        int, flag("Responses kept for `previous_response_id`, over all keys; 0 keeps none", ge=0)
    ] = 2**28
    max_stored_response_seconds: Annotated[float, flag("how long such a response is kept", gt=0)] = 86_400
