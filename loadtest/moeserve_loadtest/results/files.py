"""Result files: one JSON object a line, with the keys of `vllm bench serve` and more. Reads vLLM's too."""

import fcntl
import itertools
import json
import math
import tempfile
from array import array
from pathlib import Path
from typing import Any

import msgspec

from moeserve_files import write_atomic
from moeserve_loadtest.errors import BenchError
from moeserve_loadtest.results.metrics import analyse
from moeserve_loadtest.results.points import points
from moeserve_loadtest.results.records import Record
from moeserve_loadtest.results.result import FORMAT_VERSION, Run
from moeserve_loadtest.run.console import note
from moeserve_loadtest.run.generator import Outcome
from moeserve_loadtest.settings import Reporting
from moeserve_loadtest.textfiles import json_values, read_text

FIELDS = frozenset(Run.__struct_fields__) - {"figures", "lists"}
VLLM_FIELDS = frozenset(Run.__struct_fields__[: Run.__struct_fields__.index("dataset_name")])


class ResultFile:
    """Takes each run as it ends, and loses neither those runs nor what the file held before."""

    def __init__(self, path: Path, append: bool) -> None:
        self.path, self._append = path, append
        self.rescued = False  # whether a failed write has moved `path` to a temporary folder
        try:  # finds out now, and not after an hour's run, whether it can be written
            path.parent.mkdir(parents=True, exist_ok=True)
            if path.exists():
                path.open("ab").close()
            if not path.exists() or (path.is_file() and not append):
                tempfile.TemporaryFile(dir=path.resolve().parent).close()
        except OSError as error:
            raise BenchError(f"Cannot write {path}: {error.strerror}.") from error
        if append and path.is_file() and read_text(path).strip():
            _check_appendable(path)

    def add(self, run: Run) -> None:
        line = encode(run)
        try:
            if self._append:
                _append_line(self.path, line)
            else:
                write_keeping(self.path, line)
        except OSError as error:
            spare = Path(tempfile.mkdtemp(prefix="moeserve-bench-"), self.path.name)
            note(f"Error: Cannot write {self.path}: {error.strerror}. This run and later ones go to {spare}.")
            self.path, self.rescued = spare, True
            write_atomic(spare, line)
        self._append = True


def write_keeping(path: Path, data: bytes) -> None:
    if kept := write_atomic(path, data, backup=True):
        note(f"The earlier {path} is kept as {kept.name}.")


def _check_appendable(path: Path) -> None:
    try:
        _read(path)
    except BenchError as error:
        raise BenchError(f"Cannot append to {error}") from error
    with path.open("rb") as file:
        if b"\0" in file.read(4096):  # as in UTF-16 and gzip
            raise BenchError(f"Cannot append to {path}: save it as plain UTF-8 first.")


def _append_line(path: Path, line: bytes) -> None:
    """All of it or none. Like vLLM, this starts a line rather than ending one, so both can share a file."""
    with path.open("ab", buffering=0) as file:
        fcntl.flock(file, fcntl.LOCK_EX)  # other load tests may append too
        size = path.stat().st_size
        rest = memoryview(b"\n" * bool(size) + line)
        try:
            while rest:
                rest = rest[file.write(rest) :]
        except BaseException:
            file.truncate(size)
            raise


def encode(run: Run) -> bytes:
    fields = {name: getattr(run, name) for name in Run.__struct_fields__ if name in FIELDS}
    fields |= {name: "inf" for name in ("request_rate", "burstiness") if math.isinf(fields[name])}
    head = {"format_version": FORMAT_VERSION, "endpoint_type": run.backend, "request_goodput": None}
    flat = head | run.figures | run.lists | fields
    return msgspec.json.encode(flat | {key: value for key, value in run.metadata.items() if key not in flat})


def read_runs(path: Path) -> list[Run]:
    """Every run in a file, or in a folder's files. One with no label takes the name of `path`."""
    return _named(_read(path), path)


def read_together(paths: list[Path]) -> list[Run]:
    """Like `read_runs`, but files that each hold one run, of a load of its own, are points on one curve."""
    groups = [_read(path) for path in paths]
    runs = [run for group in groups for run in group]
    if len(paths) in (1, len(runs)) and len(points(runs)) >= len(paths):
        return runs
    return [run for group, path in zip(groups, paths, strict=True) for run in _named(group, path)]


def _named(runs: list[Run], path: Path) -> list[Run]:
    for run in runs:
        run.label = run.label or path.resolve().stem
    return runs


def _read(path: Path) -> list[Run]:
    files = [path]
    if path.is_dir():
        files = sorted(file for file in path.glob("*.json*") if file.is_file() and file.name[-1] != "~")
    runs = []
    for file in files:
        for line, value in json_values(file, read_text(file)):
            try:
                runs.append(_decode(value))
            except (ValueError, TypeError) as error:
                raise BenchError(f"{file}, line {line}: {error}.") from error
    if not runs:
        raise BenchError(f"{path} holds no results.")
    return runs


def _decode(raw: Any) -> Run:
    if not isinstance(raw, dict) or not {"completed", "duration", "output_throughput"} <= raw.keys():
        raise ValueError("this is not a result of `moeserve bench` or `vllm bench serve`")
    version = raw.get("format_version")
    if version not in (None, FORMAT_VERSION):
        raise ValueError(f"format version {json.dumps(version)} needs a newer moeserve")
    # vLLM's other top-level keys may be the user's metadata, whatever they are called.
    known = FIELDS if version else VLLM_FIELDS
    fields = {name: value for name, value in raw.items() if name in known and value is not None}
    run = msgspec.convert(fields, Run, strict=False)
    run.figures = {
        name: value
        for name, value in raw.items()
        if type(value) in (int, float) and math.isfinite(value) and name not in FIELDS
    }
    for name in ("completed", "duration", "output_throughput"):
        if name not in run.figures:
            raise ValueError(f"{name} is {json.dumps(raw[name])}, not a number")
    if (peak := run.figures.get("max_output_tokens_per_s")) is not None:  # see metrics._peaks
        run.figures["max_output_tokens_per_s"] = max(peak, run.figures["output_throughput"])
    run.figures.setdefault("failed", max(0, run.num_prompts - run.figures["completed"]))
    if not version and all(raw.get(name) for name in ("start_times", "ttfts", "itls", "output_lens")):
        _add_details(run, raw)
    return run


def _add_details(run: Run, raw: dict[str, Any]) -> None:
    """Gives a `--save-detailed` file of vLLM's our charts and intervals. Its own figures stand."""
    records = []
    columns = ("start_times", "ttfts", "itls", "input_lens", "output_lens", "errors")
    for sent, ttft, gaps, asked, answered, error in zip(
        *(raw.get(name, []) for name in columns), strict=True
    ):
        times = array("d", itertools.accumulate(gaps, initial=sent + ttft))
        records.append(Record(sent, sent, sent, times[-1], times, input_tokens=asked, output_tokens=answered))
        if error or not answered:
            records[-1].fail("error", error or "")
    records = sorted((record for record in records if record.sent > 0), key=lambda record: record.sent)
    if records:
        start = records[0].sent
        outcome = Outcome(start, max(record.ended for record in records) - start or 1.0, records)
        own = run.figures
        analyse(run, outcome, Reporting())
        run.figures = {name: value for name, value in run.figures.items() if "e2el" in name} | own
