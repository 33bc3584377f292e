"""Logs on standard error, for people or as one JSON object a line."""

import json
import logging
import sys
from datetime import UTC, datetime

from moeserve.config.supervisor import LogSettings

CLEAR_LINE = "\r\x1b[K"

# Text from a request must not be able to steer the terminal or pass for a record of its own.
_ESCAPES = {code: f"\\x{code:02x}" for code in (*range(32), *range(127, 160))} | {9: "\t", 10: "\n    "}


class PlainFormatter(logging.Formatter):
    def __init__(self, process: str, on_terminal: bool) -> None:
        super().__init__()
        self._process = process
        self._start = CLEAR_LINE if on_terminal else ""  # a progress bar may be on the line

    def format(self, record: logging.LogRecord) -> str:
        request = f"[{record.request_id}] " if hasattr(record, "request_id") else ""
        text = (request + super().format(record)).translate(_ESCAPES)
        time = self.formatTime(record, "%m-%d %H:%M:%S")
        return f"{self._start}{time} {record.levelname} {self._process}: {text}"


class JsonFormatter(logging.Formatter):
    def __init__(self, process: str) -> None:
        super().__init__()
        self._process = process
        self._standard_fields = {*vars(logging.makeLogRecord({})), "message", "color_message"}

    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "process": self._process,
            "logger": record.name,
            "message": record.getMessage(),
        }
        entry |= {name: value for name, value in vars(record).items() if name not in self._standard_fields}
        if record.exc_info:
            entry["exception"] = self.formatException(record.exc_info)
        return json.dumps(entry, default=str)


def draws_on_terminal(settings: LogSettings) -> bool:
    return settings.log_format == "plain" and sys.stderr.isatty()


def configure_logging(settings: LogSettings, process: str) -> None:
    handler = logging.StreamHandler()
    if settings.log_format == "json":
        handler.setFormatter(JsonFormatter(process))
    else:
        handler.setFormatter(PlainFormatter(process, draws_on_terminal(settings)))
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    logging.captureWarnings(True)
    # Other libraries stay at warnings: below that they log URLs, headers and bodies.
    for package in ("moeserve", "moeserve_kernels"):
        logging.getLogger(package).setLevel(settings.log_level.upper())
