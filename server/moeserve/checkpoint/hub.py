"""Turns a folder or a Hugging Face name into a local folder."""

import glob
import io
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from huggingface_hub import errors, snapshot_download
from huggingface_hub.utils.tqdm import tqdm

from moeserve.checkpoint.shards import require_weights, weight_map
from moeserve.errors import StartupError

Progress = Callable[[str, int, int], None]  # a label, bytes done, bytes in all

SMALL_FILES = ["*.json", "*.jinja", "*.model", "*.tiktoken", "merges.txt"]
HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


def fetch_metadata(name: str, revision: str | None = None, download_dir: str | None = None) -> Path:
    """A folder with the model's config, tokenizer and templates, but perhaps not yet its weights."""
    return _local_folder(name) or _download(name, revision, download_dir, SMALL_FILES, None)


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
    name: str, revision: str | None, download_dir: str | None, patterns: list[str], progress: Progress | None
) -> Path:
    try:
        folder = snapshot_download(
            name,
            revision=revision,
            cache_dir=download_dir,
            allow_patterns=patterns,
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
        return (
            f"{name} is not a folder, is not in the download cache, and cannot be fetched from Hugging Face."
        )
    reason = str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
    return f"{name} could not be downloaded: {reason}."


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
