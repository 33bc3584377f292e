"""What the operator sees while the server starts."""

import json
import logging
import shlex
import sys
import time

from moeserve.config import Settings
from moeserve.logs import CLEAR_LINE, draws_on_terminal

logger = logging.getLogger(__name__)

BAR_WIDTH = 30
LOG_EVERY_SECONDS = 5
LOCAL_HOSTS = ("127.0.0.1", "localhost", "::1")


class ProgressDisplay:
    """A bar on a terminal, and an occasional line anywhere else."""

    def __init__(self, settings: Settings) -> None:
        self._draws = draws_on_terminal(settings.logs)
        self._logged_at: dict[str, float] = {}

    def show(self, label: str, done: int, total: int) -> None:
        share, now = min(done / total, 1) if total else 0, time.monotonic()
        if self._draws:
            bar = ("#" * round(share * BAR_WIDTH)).ljust(BAR_WIDTH, "-")
            sys.stderr.write(CLEAR_LINE + ("" if share == 1 else f"{label} [{bar}] {share:.0%}"))
            sys.stderr.flush()
        elif label not in self._logged_at or now > self._logged_at[label] + LOG_EVERY_SECONDS:
            self._logged_at[label] = now
            logger.info("%s: %.0f%%", label, 100 * share)


def announce(settings: Settings, seconds: float) -> None:
    api = settings.api
    host = {"0.0.0.0": "127.0.0.1", "": "127.0.0.1", "::": "::1"}.get(api.host, api.host)
    host = f"[{host}]" if ":" in host else host
    url = f"{'https' if api.ssl_certfile else 'http'}://{host}:{api.port}"
    model = api.served_model_name[0] if api.served_model_name else settings.model.model
    body = json.dumps({"model": model, "messages": [{"role": "user", "content": "Hello!"}]})
    key = ' -H "Authorization: Bearer $VLLM_API_KEY"' if api.api_key else ""
    if api.host in LOCAL_HOSTS:
        reach = "Only this machine can connect; --host 0.0.0.0 opens it to others."
    else:
        reach = f"Listening on {api.host}" + ("." if api.api_key else ", and no --api-key is asked for.")
    lines = [
        f"Ready in {seconds:.0f} s, serving {model}",
        f"HTTP  {url}",
        f"gRPC  {host}:{api.grpc_port}",
        reach,
        f"curl {url}/v1/chat/completions{key} -H 'Content-Type: application/json' -d {shlex.quote(body)}",
    ]
    logger.info("\n".join(lines))
