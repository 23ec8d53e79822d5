"""The metadata of OME-TIFF files: their scenes, pixel sizes and channels."""

import math
import re
from dataclasses import dataclass
from xml.etree.ElementTree import Element

from defusedxml import ElementTree
from tifffile import TiffFile, TiffPageSeries

from pathal.common.errors import format_truncated_list
from pathal.datasets.wsi.backend import PixelSize

# µm per unit, by the unit's name in OME-XML or ImageJ.
MICRONS_BY_UNIT_NAME = {"pm": 1e-6, "nm": 1e-3, "mm": 1e3, "cm": 1e4, "m": 1e6, "in": 25_400.0}
MICRONS_BY_UNIT_NAME |= dict.fromkeys(("µm", "μm", "um", "micron", "microns", r"\u00B5m"), 1.0)

_FLUOROPHORE_NAME = re.compile(
    r"(?i)dapi|hoechst|fitc|tritc|\bcy ?\d|alexa|\baf ?\d{3}|[gry]fp\b|cherry|texas|\bopal|fluor"
)
_BRIGHTFIELD_NAME = re.compile(r"(?i)bright ?field|transmitted")
_ASSOCIATED_IMAGE_NAME = re.compile(
    r"(?i)(.*[\W_])?(label|macro|overview|preview|thumbnail)([ _]?image)?"
)
# Matches punctuation, and a channel's index as in "C1", "ch_0", "Channel:0:2" or "c:1/3 - FILE".
_CHANNEL_NUMBERING = re.compile(r"^c:\d/\d.*|^(channel|ch|c)?[\W_]*\d(:\d)?(?!\d)|channel|[\W_]")
_RGB_CHANNEL_NAMES = (["red", "green", "blue"], ["r", "g", "b"])
_RGB_CHANNEL_COLORS = [0xFF0000, 0x00FF00, 0x0000FF]


@dataclass(frozen=True)
class TiffImage:
    """A TIFF series and its OME-XML Pixels element, which is empty outside OME-TIFF."""

    series: TiffPageSeries
    metadata: Element

    @property
    def size(self) -> tuple[int, int]:
        """Width and height in pixels."""
        return self.series.keyframe.imagewidth, self.series.keyframe.imagelength

    @property
    def channels(self) -> list[dict[str, str]]:
        """The attributes of each channel in OME-XML, or else the labels of a gray ImageJ stack."""
        keyframe = self.series.keyframe
        if keyframe.parent.is_ome or keyframe.samplesperpixel > 1:
            return [channel.attrib for channel in self.metadata.findall("{*}Channel")]
        labels = (keyframe.parent.imagej_metadata or {}).get("Labels", [])
        labels = [labels] if isinstance(labels, str) else labels[:3]
        return [{"Name": label.partition("\n")[0]} for label in labels]

    @property
    def pixel_size(self) -> PixelSize | None:
        """The width and height of a pixel in µm, if `metadata` records them."""
        mpp_x, mpp_y = (
            float(self.metadata.get(key, 0))
            * MICRONS_BY_UNIT_NAME.get(self.metadata.get(f"{key}Unit", "µm"), 0)
            for key in ("PhysicalSizeX", "PhysicalSizeY")
        )
        return (mpp_x, mpp_y or mpp_x) if mpp_x else None


def list_tiff_scenes(file: TiffFile) -> list[TiffImage]:
    """Return the specimen images of `file`; only OME-TIFF can have more than one.

    Labels, overviews, reduced copies and the images of companion files are excluded.

    Raises:
        ValueError: If `file` has no image.
    """
    if not file.series:
        raise ValueError("it contains no image and may be truncated; copy or export it again")
    images = _attach_metadata(file)
    images = [image for image in images if image.series.keyframe.parent is file] or images
    images = [image for image in images if not _is_associated_image(image)] or images
    if not file.is_ome:
        return [max(images, key=lambda image: math.prod(image.size))]
    return [image for image in images if not any(_is_reduced_copy(image, o) for o in images)]


def _attach_metadata(file: TiffFile) -> list[TiffImage]:
    """Pair each series of `file` with the first unused OME Pixels element of the same size."""
    root = ElementTree.fromstring(file.ome_metadata) if file.ome_metadata else Element("OME")
    elements, images = root.findall(".//{*}Pixels"), []
    for series in file.series:
        size = (str(series.keyframe.imagewidth), str(series.keyframe.imagelength))
        matches = [item for item in elements if (item.get("SizeX"), item.get("SizeY")) == size]
        if matches:
            elements.remove(matches[0])
        images.append(TiffImage(series, matches[0] if matches else Element("Pixels")))
    return images


def _is_associated_image(image: TiffImage) -> bool:
    series = image.series
    return series.keyframe.is_reduced or bool(_ASSOCIATED_IMAGE_NAME.fullmatch(series.name))


def _is_reduced_copy(image: TiffImage, original: TiffImage) -> bool:
    """Return whether `image` covers the physical extent of `original` with coarser pixels."""
    if not (image.pixel_size and original.pixel_size):
        return False
    factor = image.pixel_size[0] / original.pixel_size[0]
    lengths = zip(image.size, original.size, strict=True)
    return factor > 1.5 and all(abs(length - full / factor) <= 1 for length, full in lengths)


def check_brightfield(image: TiffImage) -> None:
    """Raise ValueError if the metadata marks any channel of `image` as fluorescent."""
    page = image.series.keyframe
    if page.is_qpi and page.samplesperpixel == 1:  # brightfield QPTIFF is RGB
        raise create_channel_error("fluorescence channels")
    if any(map(_is_fluorescent, image.channels)):
        names = format_truncated_list(channel.get("Name", "unnamed") for channel in image.channels)
        raise create_channel_error(f"fluorescence channels ({names})")


def _is_fluorescent(channel: dict[str, str]) -> bool:
    """Return whether the OME attributes `channel` describe a fluorescence channel.

    The first attribute that names a brightfield method or a fluorophore takes precedence. Otherwise
    any fluorophore or wavelength attribute indicates fluorescence.
    """
    for key in ("ContrastMethod", "Name", "Fluor", "IlluminationType", "AcquisitionMode"):
        if _BRIGHTFIELD_NAME.search(value := channel.get(key, "")):
            return False
        if _FLUOROPHORE_NAME.search(value):
            return True
    return any(map(channel.get, ("Fluor", "ExcitationWavelength", "EmissionWavelength")))


def read_rgb_order(image: TiffImage) -> list[int]:
    """Return the indices of red, green and blue among the three grayscale channels of `image`.

    Raises:
        ValueError: If the channels have distinct names that are not these colors.
    """
    channels = image.channels
    full_names = [channel.get("Name", "") for channel in channels]
    names = [_CHANNEL_NUMBERING.sub("", name.casefold()) for name in full_names]
    for expected_names in _RGB_CHANNEL_NAMES:
        if sorted(names) == sorted(expected_names):
            return [names.index(name) for name in expected_names]
    if any(names) and len(set(full_names)) > 1:
        raise create_channel_error(f"the channels {format_truncated_list(full_names)}")
    # OME packs a color as a signed 32-bit RGBA integer.
    colors = [int(channel.get("Color", -1)) >> 8 & 0xFFFFFF for channel in channels]
    if sorted(colors) == sorted(_RGB_CHANNEL_COLORS):
        return [colors.index(color) for color in _RGB_CHANNEL_COLORS]
    return [0, 1, 2]


def create_channel_error(channels: str) -> ValueError:
    """Create the error for an image whose `channels` are not brightfield RGB or grayscale."""
    return ValueError(f"it has {channels}, but pathal reads brightfield images; export it as RGB")
