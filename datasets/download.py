"""Downloads, verifies and extracts the archive of a dataset."""

import hashlib
import shutil
from http import HTTPStatus
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import BinaryIO

from filelock import FileLock
from tqdm import tqdm
lazy import requests
lazy from requests.adapters import HTTPAdapter
lazy from urllib3 import Retry

from pathal.common.cache import get_cache_directory
from pathal.common.errors import DatasetError

_CHUNK_BYTES = 1 << 20
_TIMEOUT_SECONDS = 60
_RETRY_COUNT, _BACKOFF_SECONDS = 3, 1
_TRANSIENT_STATUSES = (408, 429, 500, 502, 503, 504)


def download_archive(url: str, md5: str, directory: Path) -> None:
    """Download the ZIP archive at `url` and extract it atomically, unless `directory` exists.

    An interrupted download stays beside `directory`, and the next call resumes it.

    Raises:
        DatasetError: If the download fails, or the archive's checksum is not `md5`.
    """
    archive_path = directory.with_name(f".download-{md5}.zip")
    with FileLock(get_cache_directory("downloads") / f"{md5}.lock"):
        if directory.is_dir():
            return
        with DatasetError.wrap_file_errors(directory):
            directory.parent.mkdir(parents=True, exist_ok=True)
            _download_file(url, archive_path)
            if _compute_md5(archive_path) != md5:
                archive_path.unlink()
                raise DatasetError(f"{url}: the MD5 checksum is not {md5}. Repeat the command")
            with TemporaryDirectory(dir=directory.parent, prefix=".download") as temporary_path:
                shutil.unpack_archive(archive_path, temporary_path)
                Path(temporary_path, directory.name).rename(directory)
            archive_path.unlink()


def _download_file(url: str, path: Path) -> None:
    """Download `url` to `path`, resuming at the current size of the file.

    A failed request is retried if it appended any bytes, and otherwise raises DatasetError.
    """
    retry = Retry(
        _RETRY_COUNT, status_forcelist=_TRANSIENT_STATUSES, backoff_factor=_BACKOFF_SECONDS
    )
    with requests.Session() as session, path.open("ab") as file:
        for prefix in ("http://", "https://"):
            session.mount(prefix, HTTPAdapter(max_retries=retry))
        session.headers["User-Agent"] = f"pathal/{version('pathal')}"  # Zenodo throttles others
        session.headers["Accept-Encoding"] = "identity"  # a range counts encoded bytes
        while True:
            offset = file.tell()
            try:
                return _append_response(session, url, file)
            except requests.RequestException as error:
                if file.tell() <= offset:
                    raise DatasetError(
                        f"{url}: download failed: {error}\n"
                        f"Repeat the command to resume it, or delete {path} to start again"
                    ) from error


def _append_response(session: requests.Session, url: str, file: BinaryIO) -> None:
    headers = {"Range": f"bytes={file.tell()}-"} if file.tell() else {}
    with session.get(url, headers=headers, stream=True, timeout=_TIMEOUT_SECONDS) as response:
        if response.status_code == HTTPStatus.RANGE_NOT_SATISFIABLE:
            return  # the file is complete
        response.raise_for_status()
        if response.status_code != HTTPStatus.PARTIAL_CONTENT:
            file.truncate(file.seek(0))
        total = file.tell() + int(response.headers.get("Content-Length", 0))
        with tqdm(
            desc=url.rpartition("/")[2], total=total, initial=file.tell(), unit="B", unit_scale=True
        ) as progress_bar:
            for chunk in response.iter_content(_CHUNK_BYTES):
                progress_bar.update(file.write(chunk))


def _compute_md5(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, lambda: hashlib.md5(usedforsecurity=False)).hexdigest()
