"""Tests of dataset downloads, from a local HTTP server."""

import functools
import hashlib
import http.server
import shutil
import threading

import pytest
from files import create_flat_image, save_image

from pathal.datasets import DatasetError, download
from pathal.datasets.adapters.patches import Kather2016, NctCrc
from pathal.datasets.base import Archive
from pathal.datasets.download import download_archive


@pytest.fixture
def mirror_url(tmp_path):
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path / "served")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def serve_archive(tmp_path, archive):
    for label in ("01_TUMOR", "02_STROMA"):
        save_image(
            tmp_path / "source" / archive.directory_name / label / "a.tif", create_flat_image(8, 8)
        )
    zip_path = shutil.make_archive(
        tmp_path / "served" / archive.directory_name,
        "zip",
        tmp_path / "source",
        archive.directory_name,
    )
    return Archive(
        archive.url,
        hashlib.md5((tmp_path / zip_path).read_bytes()).hexdigest(),
        archive.directory_name,
    )


@pytest.mark.parametrize(("dataset_class", "patch_count"), [(Kather2016, 2), (NctCrc, 4)])
def test_download_verifies_checksum_and_extracts_archives(
    tmp_path, mirror_url, monkeypatch, dataset_class, patch_count
):
    dataset = dataset_class(root=tmp_path / "data", mirror=mirror_url)
    with pytest.raises(DatasetError, match=r"(?s)Expected layout.*Zenodo.*--download"):
        dataset.catalog()
    with pytest.raises(DatasetError, match="404"):
        dataset.download()

    served_archives = [serve_archive(tmp_path, archive) for archive in dataset.list_archives()]
    with pytest.raises(DatasetError, match="MD5"):  # the checksums are those of the real archives
        dataset.download()
    assert not list(dataset.root.iterdir())

    monkeypatch.setattr(dataset_class, "list_archives", lambda _: served_archives)
    dataset.download()
    assert len(dataset.catalog().entries) == patch_count


@pytest.mark.parametrize(
    ("responses", "expected_offsets"),
    [
        (["disconnect", 429, "disconnect", "complete"], [0, 200, 200, 400]),
        (["disconnect", 403, "complete"], [0, 200, 200]),
        (["disconnect", "ignore range"], [0, 200]),
        (["disconnect", 416, "complete"], [0, 200, 0]),
    ],
)
def test_download_archive_resumes_within_and_across_calls(
    tmp_path, monkeypatch, responses, expected_offsets
):
    archive = serve_archive(tmp_path, Archive("", "", "patches"))
    content, offsets, headers = (tmp_path / "served/patches.zip").read_bytes(), [], {}

    class FlakyHandler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            response = responses[len(offsets)]
            offsets.append(offset := int(self.headers.get("Range", "bytes=0-")[6:-1]))
            headers.update(self.headers)
            if isinstance(response, int):
                self.send_error(response)
                return
            body = content if response == "ignore range" else content[offset:]
            self.send_response(200 if body == content else 206)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body[:200] if response == "disconnect" else body)

    monkeypatch.setattr(download, "_CHUNK_BYTES", 100)
    monkeypatch.setenv("HF_TOKEN", "hf_token")
    directory = tmp_path / "data/patches"
    with http.server.HTTPServer(("127.0.0.1", 0), FlakyHandler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/patches.zip"
        if responses[1] in (403, 416):
            with pytest.raises(DatasetError, match="Repeat the command"):
                download_archive(url, archive.md5, directory)
        download_archive(url, archive.md5, directory)
        server.shutdown()
    assert offsets == expected_offsets and headers.pop("User-Agent").startswith("pathal/")
    assert set(headers) == {"Accept", "Accept-Encoding", "Connection", "Host", "Range"}
    assert list(directory.parent.iterdir()) == [directory] and len(list(directory.glob("*/*"))) == 2
