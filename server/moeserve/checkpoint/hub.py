"""Turns a folder or a Hugging Face name into a local folder, or only into its list of tensors."""

import glob
import io
import logging
import os
import re
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

from huggingface_hub import errors, parse_safetensors_file_metadata, snapshot_download
from huggingface_hub.utils import SafetensorsFileMetadata
from huggingface_hub.utils.tqdm import tqdm

from moeserve.checkpoint.shards import SINGLE_FILE, require_weights, weight_map
from moeserve.errors import StartupError

logger = logging.getLogger(__name__)

Progress = Callable[[str, int, int], None]  # a label, bytes done, bytes in all

SMALL_FILES = ["*.json", "*.jinja", "*.model", "*.tiktoken", "merges.txt"]
NESTED_JSON = "*/*.json"  # of a publisher's own code and tests
# If a repository has one of these and the cache lacks it, replies would silently differ.
VITAL_FILES = [
    *("config.json", "hf_quant_config.json", "generation_config.json"),
    *("tokenizer.json", "tokenizer_config.json", "chat_template.jinja"),
]
HEADERS_AT_ONCE = 16
HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


def fetch_metadata(name: str, revision: str | None = None, download_dir: str | None = None) -> Path:
    """A folder with the model's config, tokenizer and templates, but perhaps not yet its weights."""
    if folder := _local_folder(name):
        return folder
    try:
        return _download(name, revision, download_dir, SMALL_FILES)
    except StartupError as error:
        if not isinstance(error.__cause__, errors.LocalEntryNotFoundError):
            raise
    # Offline, with a cache that another tool filled with only the files that it needed.
    return _download(name, revision, download_dir, VITAL_FILES)


def fetch_headers(name: str, folder: Path) -> dict[str, SafetensorsFileMetadata] | None:
    """The header of each weight file that `folder` has yet to get. None if the hub cannot be asked."""
    if _local_folder(name):
        return None
    files = sorted(set(weight_map(folder).values())) or [SINGLE_FILE]
    fetch = partial(parse_safetensors_file_metadata, name, revision=folder.name)
    try:
        with ThreadPoolExecutor(HEADERS_AT_ONCE) as pool:
            return dict(zip(files, pool.map(fetch, files), strict=True))
    except Exception as error:  # a download may still succeed, and loading checks the tensors again
        logger.warning("Only the config of %s can be checked, not its tensors: %s.", name, _reason(error))
        return None


def fetch_weights(
    name: str, revision: str | None = None, download_dir: str | None = None, progress: Progress | None = None
) -> Path:
    """The same folder, with every weight file in it."""
    folder = fetch_metadata(name, revision, download_dir)
    if not _local_folder(name):
        shards = [glob.escape(shard) for shard in set(weight_map(folder).values())]
        commit = folder.name  # the branch may have moved since
        folder = _download(name, commit, download_dir, shards or ["*.safetensors"], progress)
    require_weights(folder)
    return folder


def _local_folder(name: str) -> Path | None:
    path = Path(os.path.expanduser(name))
    if name and path.is_dir():
        return path
    if path.is_file():
        raise StartupError(f"{name} is a file: give the folder that holds config.json and the weights.")
    if not HUB_NAME.fullmatch(name):
        raise StartupError(
            f"{name!r} is neither a folder nor a Hugging Face name such as Qwen/Qwen3-30B-A3B."
        )
    return None


def _download(
    name: str,
    revision: str | None,
    download_dir: str | None,
    patterns: list[str],
    progress: Progress | None = None,
) -> Path:
    try:
        folder = snapshot_download(
            name,
            revision=revision,
            cache_dir=download_dir,
            allow_patterns=patterns,
            ignore_patterns=NESTED_JSON,
            tqdm_class=_reporting_to(progress),
        )
    except Exception as error:  # the hub's client raises its own, its HTTP library's and the system's
        raise StartupError(_explain(error, name, revision)) from error
    return Path(folder)


def _explain(error: Exception, name: str, revision: str | None) -> str:
    if isinstance(error, errors.GatedRepoError):
        return f"{name} is gated: accept its terms on Hugging Face and set HF_TOKEN."
    if isinstance(error, errors.RevisionNotFoundError):
        return f"{name} has no revision {revision!r}."
    if isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError):
        return f"{name} is neither a folder nor a model on Hugging Face; if it is private, set HF_TOKEN."
    if isinstance(error, errors.LocalEntryNotFoundError):
        if missing := re.search(r"are missing \((.+?)\)", str(error)):
            return f"The download cache lacks {missing[1]} of {name}, and Hugging Face cannot be reached."
        return (
            f"{name} is not a folder, is not in the download cache, and cannot be fetched from Hugging Face."
        )
    return f"{name} could not be downloaded: {_reason(error)}."


def _reason(error: Exception) -> str:
    return str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__


def _reporting_to(progress: Progress | None) -> type[tqdm]:
    """A progress bar class for the hub's client that draws nothing and passes the byte counts on."""

    class Reporter(tqdm):
        def __init__(self, *args: Any, **options: Any) -> None:
            # Newer clients count bytes twice: as they arrive, compressed, and as they are written.
            self.reports = options.get("unit") == "B" and "transfer" not in (options.get("name") or "")
            super().__init__(*args, **options | {"file": io.StringIO(), "disable": False})

        def display(self, *args: Any, **options: Any) -> None:
            if progress and self.reports and self.total:
                progress("Downloading", int(self.n), int(self.total))

    return Reporter
