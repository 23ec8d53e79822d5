"""Tests of downloads from the Hugging Face hub, with a mocked client."""

import hashlib

import httpx2
import huggingface_hub
import pytest
from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError
from huggingface_hub.utils import hf_raise_for_status
from tiny_encoders import TINY_VIT_OPTIONS

from pathal.benchmark.learners.config import EncoderConfig
from pathal.benchmark.learners.encoders import hub
from pathal.benchmark.learners.encoders.weights import create_backbone, fetch_weights
from pathal.common.errors import StudyError


@pytest.mark.parametrize("name", ["uni", "midnight", "hf-hub:a/b"])
@pytest.mark.parametrize(
    ("status", "headers", "expected"),
    [
        (401, {"X-Error-Code": "GatedRepo"}, "gated. Sign in at https://huggingface.co/{} "),
        (403, {}, "gated. Sign in at https://huggingface.co/{} .* fine-grained token"),
        (404, {}, "Check the name"),
    ],
)
def test_fetch_weights_reports_cause_of_http_error(monkeypatch, name, status, headers, expected):
    def raise_http_error(*_, **__):
        request = httpx2.Request("GET", "https://hub.invalid")
        try:
            hf_raise_for_status(httpx2.Response(status, headers=headers, request=request))
        except HfHubHTTPError as error:  # the client wraps most statuses
            raise LocalEntryNotFoundError("check your connection") from error

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", raise_http_error)
    with pytest.raises(StudyError, match=expected.format(hub.get_repository(name))):
        fetch_weights(EncoderConfig(name=name))


@pytest.mark.parametrize("uses_xet", [False, True])
def test_repair_download_replaces_only_corrupt_weights(tmp_path, monkeypatch, uses_xet):
    blob_path, downloads = tmp_path / hashlib.sha256(b"weights").hexdigest(), []
    if uses_xet:
        blob_path.symlink_to("ab" * 32)
    (tmp_path / "model.safetensors").symlink_to(blob_path.name)
    cached_paths = {"model.safetensors": str(tmp_path / "model.safetensors")}
    monkeypatch.setattr(
        huggingface_hub, "try_to_load_from_cache", lambda filename, **_: cached_paths.get(filename)
    )
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda **call: downloads.append(call))
    for content, expected in (b"weights", []), (bytes(7), [True]):
        blob_path.write_bytes(content)
        hub.repair_download("a/b")
        assert [call["force_download"] for call in downloads] == expected


@pytest.mark.parametrize(
    ("name", "repository"),
    [
        ("hf_hub:MahmoodLab/UNI", "MahmoodLab/UNI"),
        ("hf-hub:mahmoodlab/uni@V1", "MahmoodLab/UNI@V1"),
        ("uni@V1", "MahmoodLab/UNI@V1"),
    ],
)
def test_create_backbone_applies_registry_settings_to_encoder_aliases(name, repository):
    network = create_backbone(EncoderConfig(name=name, options=TINY_VIT_OPTIONS), pretrained=False)
    assert network.pretrained_cfg["hf_hub_id"] == hub.get_repository(name) == repository
    assert "blocks.0.ls1.gamma" in network.state_dict()


def test_download_json_replaces_only_corrupt_cached_copy(tmp_path, monkeypatch):
    cached_path, downloaded_path = tmp_path / "cached", tmp_path / "downloaded"
    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", lambda **_: str(cached_path))
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda **_: str(downloaded_path))
    cases = (b"{}", cached_path), (b"{", downloaded_path), (bytes(2), downloaded_path)
    for content, expected in cases:
        cached_path.write_bytes(content)
        assert hub.download_json("a/b", "config.json") == expected
