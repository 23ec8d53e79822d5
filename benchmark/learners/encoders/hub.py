"""Downloads model configs from the Hugging Face hub, and reports download errors."""

import json
import re
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub.errors import GatedRepoError, HfHubHTTPError

from pathal.benchmark.learners.config import EncoderConfig
from pathal.benchmark.learners.encoders.registry import find_encoder_spec
from pathal.common.errors import StudyError, check_file_size
from pathal.common.hashing import hash_file

MODEL_CONFIG_FILE, PREPROCESSOR_CONFIG_FILE = "config.json", "preprocessor_config.json"
_WEIGHTS_FILES = ("model.safetensors", "pytorch_model.bin")


def get_repository(encoder_name: str) -> str:
    """Return the encoder's `OWNER/MODEL[@REVISION]`, or "" if `encoder_name` is a timm name."""
    if spec := find_encoder_spec(encoder_name):
        return spec.repository + "".join(encoder_name.partition("@")[1:])
    is_hub_name = encoder_name.startswith(("hf-hub:", "hf_hub:"))
    return encoder_name.partition(":")[2] if is_hub_name else ""


def parse_repository(repository: str) -> dict[str, Any]:
    """Split `OWNER/MODEL[@REVISION]` into the hub client's `repo_id` and `revision` arguments."""
    repo_id, _, revision = repository.partition("@")
    return {"repo_id": repo_id, "revision": revision or None}


def download_json(repository: str, filename: str) -> Path:
    """Return the cached path of `filename` in `repository`, downloading it unless valid JSON."""
    arguments: dict[str, Any] = parse_repository(repository) | {"filename": filename}
    cached_path = huggingface_hub.try_to_load_from_cache(**arguments)
    if isinstance(cached_path, str) and _is_json(Path(cached_path)):
        return Path(cached_path)
    is_corrupt = isinstance(cached_path, str)
    return Path(huggingface_hub.hf_hub_download(force_download=is_corrupt, **arguments))


def fetch_config_file(encoder: EncoderConfig, filename: str = MODEL_CONFIG_FILE) -> Path:
    """Return `filename` from the directory of `encoder.weights`, or else from the hub."""
    if encoder.weights and (local_path := encoder.weights.with_name(filename)).is_file():
        return local_path
    repository = get_repository(encoder.name)
    try:
        return download_json(repository, filename)
    except Exception as error:
        hint = (
            f"Or download its {filename} and model.safetensors elsewhere into one directory, and "
            "add --set encoder.weights=FILE"
        )
        resource = f"the {filename} of {encoder.name}"
        raise create_download_error(resource, repository, error, hint) from error


def read_config(encoder: EncoderConfig, filename: str = MODEL_CONFIG_FILE) -> dict[str, Any]:
    """Parse the JSON file that `fetch_config_file` returns."""
    path = fetch_config_file(encoder, filename)
    with StudyError.wrap_file_errors(path, TypeError):
        check_file_size(path, 50)
        return dict(json.loads(path.read_bytes()))


def list_local_config_files(encoder: EncoderConfig) -> list[Path]:
    """Return the JSON files in the directory of `encoder.weights` that affect the features."""
    if not (encoder.weights and _needs_model_config(encoder)):
        return []
    paths = map(encoder.weights.with_name, (MODEL_CONFIG_FILE, PREPROCESSOR_CONFIG_FILE))
    return [path for path in paths if path.is_file()]


def is_transformers_format(encoder: EncoderConfig) -> bool:
    """Return whether `encoder` is built by transformers and not by timm."""
    return _needs_model_config(encoder) and "architecture" not in read_config(encoder)


def repair_download(repository: str) -> None:
    """Download the cached weights of `repository` again if they fail their SHA-256 check.

    The hub client never verifies cached files.
    """
    for filename in _WEIGHTS_FILES:
        arguments: dict[str, Any] = parse_repository(repository) | {"filename": filename}
        cached_path = huggingface_hub.try_to_load_from_cache(**arguments)
        if isinstance(cached_path, str) and _is_corrupt_download(Path(cached_path)):
            huggingface_hub.hf_hub_download(force_download=True, **arguments)


def create_download_error(
    resource: str, repository: str, error: BaseException, offline_hint: str
) -> StudyError:
    """Return a `StudyError` for the failed download of `resource`, with a gated-model hint.

    If `error` is not an access denial, the hint is to check the name and the network.
    """
    cause: BaseException | None = error
    while cause and not _is_access_denied(cause):
        cause = cause.__cause__
    if not cause:
        return StudyError(
            f"cannot download {resource}: {error}\nCheck the name and the network. {offline_hint}"
        )
    url = f"https://huggingface.co/{parse_repository(repository)['repo_id']}"
    return StudyError(
        f"cannot download {resource}: the model is gated. Sign in at {url} and accept its terms. "
        "Once you have access, run `hf auth login` or set HF_TOKEN, and repeat the command. A "
        f"fine-grained token needs the permission to read gated repositories.\n{offline_hint}"
    )


def _needs_model_config(encoder: EncoderConfig) -> bool:
    """Return whether the architecture of `encoder` is specified only by its config.json."""
    spec = find_encoder_spec(encoder.name)
    return not spec.architecture if spec else bool(get_repository(encoder.name))


def _is_access_denied(error: BaseException) -> bool:
    """Return whether `error` is a `GatedRepoError` or an HTTP 403 error.

    The hub answers a fine-grained token without access by a plain 403, with no error code.
    """
    is_forbidden = isinstance(error, HfHubHTTPError) and error.response.status_code == 403
    return is_forbidden or isinstance(error, GatedRepoError)


def _is_json(path: Path) -> bool:
    try:
        json.loads(path.read_bytes())
    except ValueError:
        return False
    return True


def _is_corrupt_download(path: Path) -> bool:
    """Return whether the cached file `path` links to a SHA-256 that does not match its content.

    Only the first link counts. With Xet, that blob links on to a name that is another kind of hash.
    """
    expected_hash = path.readlink().name if path.is_symlink() else ""
    return bool(re.fullmatch("[0-9a-f]{64}", expected_hash)) and hash_file(path) != expected_hash
