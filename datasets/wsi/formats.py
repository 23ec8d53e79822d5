"""The file formats of slides: which are readable, and which files and scenes each consists of."""

import re
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path, PurePosixPath
from zipfile import BadZipFile, ZipFile

import openslide
import tifffile

from pathal.datasets.wsi.backend import DECODE_ERRORS
from pathal.datasets.wsi.dicom import has_dicom_signature, read_dicom_series
from pathal.datasets.wsi.ome import list_tiff_scenes

SCANNER_SUFFIXES = frozenset(
    {".avs", ".bif", ".czi", ".dcm", ".mrxs", ".ndpi", ".qptiff", ".scn", ".svs", ".svslide"}
    | {".vms", ".vmu"}
)
INDEX_SUFFIXES = frozenset({".vms", ".vmu"})  # INI files whose values name the slide's files
TIFF_SUFFIXES = frozenset({".tif", ".tiff", ".btf", ".tf2", ".tf8"})
PLAIN_SUFFIXES = frozenset(
    {".png", ".jpg", ".jpeg", ".jfif", ".bmp", ".webp", ".avif", ".jp2", ".j2k", ".jpx", ".ppm"}
)

_TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_SCENE_NAME = re.compile(r"(.+\.\w+)#(\d{1,6})")
_ZARR_METADATA_NAMES = frozenset({".zattrs", ".zgroup", ".zarray", "zarr.json"})
_BIO_FORMATS = "Convert it to OME-TIFF with QuPath, or with bioformats2raw and raw2ometiff"
_VENDOR_EXPORT = "Export it as SVS or OME-TIFF with the software that wrote it"
_UNSUPPORTED_FORMATS = {  # suffix -> format name, and the way to convert it
    ".vsi": ("Olympus VSI", _BIO_FORMATS),
    **dict.fromkeys((".oir", ".oib", ".oif"), ("an Olympus format", _BIO_FORMATS)),
    ".nd2": ("Nikon ND2", _BIO_FORMATS),
    ".lif": ("Leica LIF", _BIO_FORMATS),
    ".zvi": ("Zeiss ZVI", _BIO_FORMATS),
    ".ims": ("Imaris", _BIO_FORMATS),
    ".afi": ("Aperio AFI", _BIO_FORMATS),
    ".ndpis": ("Hamamatsu NDPIS", _BIO_FORMATS),
    **dict.fromkeys((".zarr", ".ozx"), ("Zarr", "Convert it to OME-TIFF with QuPath")),
    **dict.fromkeys(
        (".isyntax", ".i2syntax"),
        ("Philips iSyntax", "Convert it to OME-TIFF with isyntax2raw and raw2ometiff"),
    ),
    ".kfb": ("KFBIO", _VENDOR_EXPORT),
    ".sdpc": ("Sqray SDPC", _VENDOR_EXPORT),
    **dict.fromkeys((".mds", ".mdsx"), ("Motic MDS", _VENDOR_EXPORT)),
    **dict.fromkeys(
        (".csp", ".dyqx", ".ibl", ".rts", ".tmap", ".tron", ".zyp", ".dzi", ".szi"),
        ("a slide format", _VENDOR_EXPORT),
    ),
    **dict.fromkeys((".heic", ".heif", ".jxl", ".jxr"), ("an image format", "Save it as TIFF")),
    **dict.fromkeys((".7z", ".rar", ".tar", ".tgz"), ("an archive", "Extract any slides in it")),
}


def has_tiff_signature(path: Path) -> bool:
    """Return whether `path` is a readable file that starts like a TIFF file."""
    with suppress(OSError), path.open("rb") as file:
        return file.read(4) in _TIFF_SIGNATURES
    return False


def is_zarr_directory(path: Path, file_names: Collection[str]) -> bool:
    """Return whether the directory `path`, which contains `file_names`, is a Zarr store."""
    return path.suffix.lower() == ".zarr" or not _ZARR_METADATA_NAMES.isdisjoint(file_names)


def describe_unsupported_format(path: Path) -> str:
    """Return the format name and a conversion hint if `path` is unsupported, otherwise ""."""
    suffix = path.suffix.lower()
    if path.is_dir() and is_zarr_directory(path, [file.name for file in path.iterdir()]):
        suffix = ".zarr"
    elif _is_slide_archive(path):
        suffix = ".tar"
    if suffix not in _UNSUPPORTED_FORMATS:
        return ""
    name, hint = _UNSUPPORTED_FORMATS[suffix]
    return f"{name}, which pathal does not read. {hint}"


def _is_slide_archive(path: Path) -> bool:
    """Return whether `path` is a gzip or ZIP file of slides, judging by file names only."""
    names = [path.stem] if path.suffix.lower() == ".gz" else []
    if path.suffix.lower() == ".zip" and path.is_file():
        with suppress(BadZipFile, OSError), ZipFile(path) as archive:
            names = archive.namelist()
    suffixes = SCANNER_SUFFIXES | TIFF_SUFFIXES | _UNSUPPORTED_FORMATS.keys()
    members = (PurePosixPath(name.lower()) for name in names)
    return any(item.suffix in suffixes or item.name in _ZARR_METADATA_NAMES for item in members)


def has_slide_content(path: Path) -> bool:
    """Return whether `path`, whatever its suffix, is DICOM or a format that OpenSlide detects."""
    if not path.is_file() or path.name.upper() == "DICOMDIR":
        return False
    return has_dicom_signature(path) or bool(openslide.OpenSlide.detect_format(path))


def list_slide_files(path: Path) -> list[Path]:
    """Return all the files from which the slide at `path` is read."""
    suffix = path.suffix.lower()
    if suffix == ".mrxs":
        return [path, *sorted(path.with_suffix("").glob("*"))]
    if suffix in INDEX_SUFFIXES and path.is_file():
        values = re.findall(r"=\s*(.+?)\s*$", path.read_text(errors="replace"), re.MULTILINE)
        return [path, *sorted(file for file in path.parent.iterdir() if file.name in values)]
    if suffix in PLAIN_SUFFIXES | TIFF_SUFFIXES:
        return [path]
    return list(read_dicom_series(path)) or [path]


def split_scene(image: Path) -> tuple[Path, int | None]:
    """Split `image`, such as `a.ome.tif#2`, into its file and its 1-based scene number, if any."""
    match = _SCENE_NAME.fullmatch(image.name)
    if not match or image.exists():
        return image, None
    return image.with_name(match[1]), int(match[2])


def get_slide_stem(image: Path) -> str:
    """Return the stem of the file of `image`, followed by its scene number, as in `a.ome#2`."""
    file, scene = split_scene(image)
    return file.stem if scene is None else f"{file.stem}#{scene}"


def list_scenes(path: Path) -> dict[Path, str]:
    """Map the image path of each scene of `path` to its name; {} if there are fewer than two."""
    if path.suffix.lower() in PLAIN_SUFFIXES or not has_tiff_signature(path):
        return {}
    # An invalid file is reported when it is opened as a slide.
    with suppress(OSError, *DECODE_ERRORS), tifffile.TiffFile(path) as file:
        if file.is_ome and len(scenes := list_tiff_scenes(file)) > 1:
            return {
                path.with_name(f"{path.name}#{number}"): scene.series.name
                for number, scene in enumerate(scenes, 1)
            }
    return {}
