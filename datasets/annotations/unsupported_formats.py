"""Detection of annotation formats that pathal does not read, so that errors can name them."""

from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element

CONVERSION_HINT = "Export or convert it to QuPath's GeoJSON, or to a PNG mask"

TEXT_TABLE_SUFFIXES = (".csv", ".tsv", ".txt")  # these are labels only if named after an image
UNSUPPORTED_SUFFIXES = {
    **dict.fromkeys(TEXT_TABLE_SUFFIXES, "a table, such as a Slideflow ROI or a YOLO label file"),
    ".qpdata": "a QuPath data file",
    ".ndpa": "a Hamamatsu NDP.view annotation",
    ".roi": "an ImageJ ROI",
    ".mld": "a Visiopharm layer file",
    ".itn": "an iSyntax annotation",
    ".npy": "a NumPy array",
    ".npz": "a NumPy archive",
    ".mat": "a MATLAB file",
    ".nii": "a NIfTI image",
    ".nrrd": "an NRRD image",
    ".shp": "a shapefile",
    ".svg": "an SVG drawing",
    ".wkt": "WKT text",
}
# A key of the document, or of its first nested object, that identifies the tool.
_TOOLS_BY_JSON_KEY = {
    "shapes": "LabelMe",
    "categories": "COCO",
    "_via_img_metadata": "VGG Image Annotator",
    "regions": "VGG Image Annotator",
    "elements": "Digital Slide Archive",
    "annotation": "Digital Slide Archive",
    "location": "Cytomine",
    "collection": "Cytomine",
    "nuc": "HoVer-Net",
    "data": "Label Studio",
}
# The root tag and a child tag; "." where the root tag alone identifies the tool.
_TOOLS_BY_XML_TAGS = {
    ("annotations", "ndpviewstate"): "Hamamatsu NDP.view",
    ("annotations", "image"): "CVAT",
    ("annotation", "."): "Pascal VOC or LabelMe",
    ("session", "."): "Sedeen",
}


def check_supported_suffix(path: Path) -> None:
    """Raise ValueError if the suffix of `path` is in `UNSUPPORTED_SUFFIXES`."""
    if format_name := UNSUPPORTED_SUFFIXES.get(path.suffix.lower()):
        raise _create_format_error(format_name)


def create_json_format_error(document: dict[str, Any]) -> ValueError:
    """Create the error for a `document` that is not GeoJSON, naming its tool if it is known."""
    nested_objects = [value for value in document.values() if isinstance(value, dict)]
    for json_object in (document, *nested_objects[:1]):
        for key, tool in _TOOLS_BY_JSON_KEY.items():
            if key in json_object:
                return _create_format_error(f"{tool} JSON")
    return ValueError(f"not a QuPath export, nor other GeoJSON. {CONVERSION_HINT}")


def create_xml_format_error(root: Element) -> ValueError:
    """Create the error for an unsupported XML `root` element, naming its tool if it is known."""
    for (root_tag, child_tag), tool in _TOOLS_BY_XML_TAGS.items():
        if root.tag == root_tag and root.find(child_tag) is not None:
            return _create_format_error(f"{tool} XML")
    return ValueError(f"<{root.tag}> is neither ASAP's, Aperio's nor HALO's XML. {CONVERSION_HINT}")


def _create_format_error(format_name: str) -> ValueError:
    return ValueError(f"{format_name}, which pathal does not read. {CONVERSION_HINT}")
