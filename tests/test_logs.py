import json
import logging

from moeserve.logs import JsonFormatter, PlainFormatter

HOSTILE = "a\n12-25 00:00:00 ERROR rank 0: forged\x1b[2J\r"


def record(**fields):
    return logging.makeLogRecord({"msg": "got %s", "args": (HOSTILE,), "levelname": "INFO", **fields})


def test_plain_text_cannot_forge_a_record_or_steer_the_terminal():
    first, second = PlainFormatter("rank 0", False).format(record(request_id="r1")).split("\n")
    assert first.endswith("INFO rank 0: [r1] got a")
    assert second == "    12-25 00:00:00 ERROR rank 0: forged\\x1b[2J\\x0d"


def test_json_is_one_line_with_the_request_id_and_the_exception():
    line = JsonFormatter("rank 0").format(record(request_id="r1", exc_info=(KeyError, KeyError("k"), None)))
    entry = json.loads(line)
    assert "\n" not in line and entry["message"] == f"got {HOSTILE}"
    assert (entry["request_id"], entry["process"], entry["exception"]) == ("r1", "rank 0", "KeyError: 'k'")
