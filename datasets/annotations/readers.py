"""Reading polygon annotation files, uncompressed or inside a gzip or zip archive."""

import gzip
import re
import zlib
from pathlib import Path, PurePath
from xml.etree.ElementTree import ParseError
from zipfile import BadZipFile, ZipFile

from pathal.common.errors import DatasetError, check_file_size, format_truncated_list
from pathal.datasets.annotations.geojson import parse_geojson
from pathal.datasets.annotations.polygons import ClassifiedPoint, PolygonAnnotations
from pathal.datasets.annotations.unsupported_formats import CONVERSION_HINT
from pathal.datasets.annotations.xml import parse_xml

_PARSERS = {
    ".geojson": parse_geojson,
    ".json": parse_geojson,
    ".xml": parse_xml,
    ".annotations": parse_xml,
}
POLYGON_SUFFIXES = frozenset({*_PARSERS, ".gz", ".zip"})
MAX_POLYGON_FILE_MEGABYTES = 500
# An archive may expand by this factor, and always to this size. Parsed JSON is far larger still.
_MAX_COMPRESSION_RATIO, _MIN_DECOMPRESSION_LIMIT = 200, 4 << 20

_SUPPORTED_CONTENT = re.compile(rb'"Feature(Collection)?"|<(ASAP_)?Annotations\b')
_HEADER_BYTES = 4096

# zipfile raises RuntimeError for an encrypted member and for an unsupported compression method.
_ARCHIVE_ERRORS = (BadZipFile, EOFError, zlib.error, RuntimeError)


def read_polygon_file(path: Path) -> PolygonAnnotations:
    """Read a QuPath, ASAP, Aperio or HALO annotation file. A blank file has no polygons.

    Raises:
        DatasetError: If the file is malformed, too large or in an unsupported format.
    """
    with DatasetError.wrap_file_errors(path, ParseError, *_ARCHIVE_ERRORS):
        check_file_size(path, MAX_POLYGON_FILE_MEGABYTES)
        if not path.stat().st_size:
            return PolygonAnnotations()
        suffix, content = _read_decompressed(path)
        if not content.strip():
            return PolygonAnnotations()
        try:
            return _PARSERS[suffix](content)
        except (KeyError, IndexError, TypeError, AttributeError, RecursionError) as error:
            message = f"not a QuPath, ASAP, Aperio or HALO export. {CONVERSION_HINT}"
            raise ValueError(message) from error


def read_classified_points(path: Path) -> list[ClassifiedPoint]:
    """Return the points in the polygon file `path`, relative to the slide's scanned area."""
    with DatasetError.wrap_file_errors(path):
        check_file_size(path, MAX_POLYGON_FILE_MEGABYTES)
        # Most files have no points, and parsing their polygons in every command would be slow.
        if path.suffix.lower() in _PARSERS and b'Point"' not in path.read_bytes():
            return []
    return read_polygon_file(path).points


def find_format_error(path: Path) -> str:
    """Return the error that reading the polygon file `path` raises, or "" if its format is valid.

    A file that starts like a supported format is not parsed.
    """
    try:
        with DatasetError.wrap_file_errors(path), path.open("rb") as file:
            header = file.read(_HEADER_BYTES)
        if not _SUPPORTED_CONTENT.search(header):
            read_polygon_file(path)
    except DatasetError as error:
        return str(error)
    return ""


def contains_polygon_file(path: Path) -> bool:
    """Return whether `path` is a polygon file or an archive of one, judging by file names only."""
    if path.suffix.lower() != ".zip":
        return _get_suffix(path.name.lower().removesuffix(".gz")) in _PARSERS
    try:
        with ZipFile(path) as archive:
            return bool(_list_polygon_members(archive))
    except BadZipFile, OSError:
        return False


def _read_decompressed(path: Path) -> tuple[str, bytes]:
    """Return the suffix and content of `path`, or of the polygon file inside it."""
    max_bytes = max(_MIN_DECOMPRESSION_LIMIT, _MAX_COMPRESSION_RATIO * path.stat().st_size)
    max_bytes = min(max_bytes, MAX_POLYGON_FILE_MEGABYTES << 20)
    if path.suffix.lower() == ".zip":
        with ZipFile(path) as archive:
            name = _select_polygon_member(archive)
            with archive.open(name) as member:
                content = member.read(max_bytes + 1)
    elif path.suffix.lower() == ".gz":
        with gzip.open(path) as file:
            name, content = path.stem, file.read(max_bytes + 1)
    else:
        name, content = path.name, path.read_bytes()
    if len(content) > max_bytes:
        raise ValueError(
            f"decompresses to more than the limit of {_MAX_COMPRESSION_RATIO} times its size or "
            f"{MAX_POLYGON_FILE_MEGABYTES} MB. If it is a real export within that size, extract it"
        )
    return _get_suffix(name), content


def _select_polygon_member(archive: ZipFile) -> str:
    """Return the name of the only polygon file in `archive`, or raise ValueError."""
    names = _list_polygon_members(archive)
    if len(names) > 1:
        listing = format_truncated_list(names, 3)
        raise ValueError(f"contains several annotation files ({listing}); extract the archive")
    if not names:
        listing = format_truncated_list(archive.namelist(), 3)
        raise ValueError(f"contains no annotation file, only {listing}. {CONVERSION_HINT}")
    return names[0]


def _list_polygon_members(archive: ZipFile) -> list[str]:
    visible_names = [name for name in archive.namelist() if not PurePath(name).name.startswith(".")]
    return [name for name in visible_names if _get_suffix(name) in _PARSERS]


def _get_suffix(name: str) -> str:
    return PurePath(name).suffix.lower()
