"""Downloading a model from the Hugging Face hub into its usual cache.

The client's network errors come from an HTTP library that changes between its versions, and share
no base class, hence the broad `except` clauses.
"""

import glob
import logging
import random
import time
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from huggingface_hub import HfApi, hf_hub_download, snapshot_download
from huggingface_hub.errors import (
    GatedRepoError,
    HfHubHTTPError,
    HFValidationError,
    RepositoryNotFoundError,
    RevisionNotFoundError,
)
from tqdm import tqdm

from exserve.engine.checkpoint.adapter import CONFIG_NAME, adapter_files
from exserve.engine.checkpoint.config import read_json
from exserve.engine.checkpoint.eagle3 import is_eagle3, read_eagle3
from exserve.engine.checkpoint.files import (
    INDEX_NAME,
    StoredTensor,
    explain_no_weights,
    weight_names,
)
from exserve.engine.checkpoint.pooling import POOLING_FILES
from exserve.engine.checkpoint.vision import VISION_FILES
from exserve.engine.checkpoint.weights import Weights, check_declared_format
from exserve.engine.models.registry import parse_architecture
from exserve.engine.quantization.gptq import SETTINGS_NAME
from exserve.engine.text.tokenizer_files import check_tokenizer_files
from exserve.errors import ModelLoadError

logger = logging.getLogger(__name__)

_TIMEOUT_S = 10
_BACKOFF_S = (2.0, 4.0, 8.0, 16.0, 30.0, 30.0, 30.0)
_SMALL_FILES = {
    "config.json",
    "generation_config.json",
    INDEX_NAME,
    SETTINGS_NAME,
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/tool_use.jinja",
    *VISION_FILES,
}
_OLDER_TOKENIZER_FILES = {"tokenizer.model", "vocab.json", "merges.txt"}

OnBytes = Callable[[int, int], object]
"""Takes the bytes that have arrived, and those of the whole download."""


class Kind(NamedTuple):
    """What a repository is taken to hold."""

    config_name: str
    choose_files: Callable[[Collection[str]], list[str]]
    check: Callable[[str, str | None, Path, Collection[str]], object]
    """Takes the repository, its commit, the folder that has its config, and its files' names."""


class _UnlistedError(ModelLoadError):
    """The hub gave no listing, so a cached snapshot may stand in."""


def _model_files(offered: Collection[str]) -> list[str]:
    if not weight_names(offered):
        raise ModelLoadError(explain_no_weights(offered))
    if "config.json" not in offered:
        raise ModelLoadError("it has no config.json")
    wanted = _SMALL_FILES if "tokenizer.json" in offered else _SMALL_FILES | _OLDER_TOKENIZER_FILES
    wanted = wanted.union(filter(POOLING_FILES.fullmatch, offered))
    return sorted(wanted.intersection(offered)) + weight_names(offered)


def check_has_tokenizer(names: Collection[str]) -> None:
    if {"tokenizer.json", "tokenizer.model", "vocab.json"}.isdisjoint(names):
        raise ModelLoadError("it has no tokenizer.json; use a copy of the model that has one")


def _check_model(repo: str, commit: str | None, folder: Path, names: Collection[str]) -> None:
    """Its config, and then the headers of its weights, since a config may not name their format."""
    config = read_json(folder / "config.json")
    if is_eagle3(config):
        read_eagle3(config, fetch_headers(repo, commit, names))
        return
    check_has_tokenizer(names)
    parse_architecture(config)
    check_declared_format(config)
    if SETTINGS_NAME in names:
        hf_hub_download(repo, SETTINGS_NAME, revision=commit)
    Weights.detect(folder, config, fetch_headers(repo, commit, names))
    if "tokenizer.json" in names:
        hf_hub_download(repo, "tokenizer.json", revision=commit)
        check_tokenizer_files(folder)


def fetch_headers(repo: str, commit: str | None, names: Collection[str]) -> dict[str, StoredTensor]:
    """The names, types and shapes of a model's tensors, without their data."""
    files, tensors = weight_names(names), {}
    with ThreadPoolExecutor(8) as pool:
        parse = partial(HfApi().parse_safetensors_file_metadata, repo, revision=commit)
        for file, header in zip(files, pool.map(parse, files), strict=True):
            for name, entry in header.tensors.items():
                start, end = entry.data_offsets
                shape = tuple(entry.shape)
                tensors[name] = StoredTensor(
                    Path(file), name, entry.dtype, shape, start, end - start
                )
    return tensors


MODEL = Kind("config.json", _model_files, _check_model)
ADAPTER = Kind(CONFIG_NAME, adapter_files, lambda *_: None)


def fetch(
    repo: str,
    revision: str,
    kind: Kind,
    on_download: Callable[[], object],
    on_bytes: OnBytes | None = None,
) -> Path:
    """The newest snapshot of a revision or, if the hub does not give it, the cached one.

    The client locks each file in the cache, so processes that ask together download it once.
    """
    cached, pauses = _cached_snapshot(repo, revision, kind), iter(_BACKOFF_S)
    name = repo if revision == "main" else f"{repo}@{revision}"
    while True:
        try:
            commit, sizes = list_files(repo, revision, kind)
            if cached and cached.name == commit and all((cached / each).exists() for each in sizes):
                return cached
            on_download()
            return _download(repo, revision, commit, kind, sizes, on_bytes)
        except ModelLoadError as error:
            if cached and isinstance(error, _UnlistedError):
                return cached
            if not (fault := _transient_fault(error)) or (pause := next(pauses, None)) is None:
                raise ModelLoadError(f"cannot load {name!r}: {error}") from None
        logger.warning("The hub %s for %r. Asking again in %g s.", fault, name, pause)
        on_download()
        # Jitter, since replicas that start together meet a rate limit together.
        time.sleep(pause * random.SystemRandom().uniform(0.75, 1.25))


def _transient_fault(error: BaseException | None) -> str | None:
    """What the hub did, if it is a fault that may pass. Being offline is not."""
    while error is not None:
        if isinstance(error, HfHubHTTPError) and error.response is not None:
            status = error.response.status_code
            return f"answered {status}" if status in (408, 429) or status >= 500 else None
        if type(error).__name__ in ("ReadTimeout", "ReadError", "RemoteProtocolError"):
            return "broke off its answer"
        error = error.__cause__ or error.__context__
    return None


def list_files(repo: str, revision: str, kind: Kind = MODEL) -> tuple[str | None, dict[str, int]]:
    """A revision's commit, and the size of each file that is needed from it."""
    try:
        listing = HfApi().model_info(
            repo, revision=revision, timeout=_TIMEOUT_S, files_metadata=True
        )
    except Exception as error:
        raise _UnlistedError(explain(error, repo)) from None
    sizes = {file.rfilename: file.size or 0 for file in listing.siblings or []}
    try:
        return listing.sha, {name: sizes[name] for name in kind.choose_files(sizes)}
    except ModelLoadError as error:
        raise ModelLoadError(f"{error}{_other_branches(repo, revision)}") from None


def _download(
    repo: str,
    revision: str,
    commit: str | None,
    kind: Kind,
    sizes: Mapping[str, int],
    on_bytes: OnBytes | None,
) -> Path:
    try:
        # Refuse an unsupported model before its gigabytes arrive.
        config = Path(hf_hub_download(repo, kind.config_name, revision=commit))
        kind.check(repo, commit, config.parent, sizes)
        num_bytes = sum(size for name, size in sizes.items() if not (config.parent / name).exists())
        bar = silent_bar(on_bytes, num_bytes) if on_bytes else None
        patterns = [glob.escape(name) for name in sizes]
        return Path(
            snapshot_download(repo, revision=revision, allow_patterns=patterns, tqdm_class=bar)
        )
    except ModelLoadError:
        raise
    except GatedRepoError as error:
        raise ModelLoadError(explain(error, repo)) from None
    except Exception as error:
        raise ModelLoadError(f"the download failed ({_first_line(error)})") from None


def _cached_snapshot(repo: str, revision: str, kind: Kind) -> Path | None:
    """It may be half downloaded, which opening it will report."""
    try:
        config = hf_hub_download(repo, kind.config_name, revision=revision, local_files_only=True)
    except (OSError, ValueError):
        return None
    return Path(config).parent


def explain(error: Exception, repo: str) -> str:
    match error:
        case GatedRepoError():
            return "it is gated; accept its terms on the hub, and set HF_TOKEN"
        case RepositoryNotFoundError() | HFValidationError():
            return "there is no such folder, nor such a model on the hub (if private, set HF_TOKEN)"
        case RevisionNotFoundError():
            return "the hub has no such revision" + _other_branches(repo, "")
        case _:
            return (
                "there is no such folder or cached model, and asking the hub failed "
                f"({_first_line(error)})"
            )


def _other_branches(repo: str, revision: str) -> str:
    """EXL2 repositories keep each bit rate on a branch, and nothing on `main`."""
    try:
        branches = HfApi().list_repo_refs(repo).branches
    except Exception:
        return ""
    names = sorted(branch.name for branch in branches if branch.name != revision)
    return f"; name a branch, as in {repo}@BRANCH, out of: {', '.join(names)}" if names else ""


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


def silent_bar(on_bytes: OnBytes, num_expected: int) -> type[Any]:
    """A `tqdm_class` that draws nothing.

    The client has a bar for files, one for bytes received and one for bytes written. Their totals
    grow as each file begins, hence `num_expected`.
    """
    most = 0

    class Bar(tqdm):  # type: ignore[misc]
        def __init__(self, *args: Any, **options: Any) -> None:
            super().__init__(*args, **options | {"disable": True})
            self._counts_bytes = options.get("unit") == "B"

        def update(self, n: float | None = 1) -> None:
            nonlocal most
            if self._counts_bytes:
                with self.get_lock():
                    self.n += n or 0
                    most = max(most, int(self.n))
                    on_bytes(most, max(most, num_expected or self.total or 0))

    return Bar
