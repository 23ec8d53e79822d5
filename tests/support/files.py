"""Factories for small slides, annotation files and datasets, in the formats of real tools."""

import json

import numpy as np
import tifffile
from PIL import Image

from pathal.datasets.annotations import open_labels
from pathal.datasets.base import Entry
from pathal.datasets.label_map import LabelEncoder, get_class_names
from pathal.datasets.manifest.dataset import Folder
from pathal.datasets.tile_store import build_store
from pathal.datasets.wsi.slide import Slide

PINK, PURPLE = (220, 140, 190), (110, 50, 150)
LABEL_MAP = {"tumor": ["Tumor", 1], "stroma": ["Stroma", 2]}
DATASET_TOML = 'tile_size = 64\n[classes]\ntumor = ["Tumor", 1]\nstroma = ["Stroma", 2]\n'


def create_flat_image(width, height, color=PINK):
    return np.full((height, width, 3), color, np.uint8)


def create_textured_image(width, height, seed):
    """Create a pink image with noise that differs for every `seed`."""
    noise = np.random.default_rng(seed).integers(-12, 13, (height, width, 1))
    return (create_flat_image(width, height) + noise).astype(np.uint8)


def save_image(path, array, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(array).save(path, **options)
    return path


def create_square_ring(x, y, size):
    return [[x, y], [x + size, y], [x + size, y + size], [x, y + size], [x, y]]


def create_feature(name, *rings, kind="Polygon", **properties):
    """Create a QuPath annotation with the class `name` and the GeoJSON geometry type `kind`."""
    classification = {"classification": {"name": name}} if name else {}
    return {
        "type": "Feature",
        "geometry": {"type": kind, "coordinates": list(rings)},
        "properties": {"objectType": "annotation"} | classification | properties,
    }


def write_geojson(path, *features):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps({"type": "FeatureCollection", "features": features}))
    return path


def write_leica_slide(path, pixels, offset, canvas):
    """Write an SCN slide of size `canvas` at 0.5 mpp, whose scanned area starts at `offset`."""
    height, width = pixels.shape[:2]
    nm = [500 * value for value in (width, height, *offset, *canvas)]
    xml = f"""<?xml version="1.0"?><scn xmlns="http://www.leica-microsystems.com/scn/2010/10/01">
    <collection sizeX="{nm[4]}" sizeY="{nm[5]}"><image>
    <creationDate>2020-01-01T00:00:00Z</creationDate><device model="SCN400" version="1"/>
    <pixels sizeX="{width}" sizeY="{height}">
    <dimension sizeX="{width}" sizeY="{height}" r="0" ifd="0"/></pixels>
    <view sizeX="{nm[0]}" sizeY="{nm[1]}" offsetX="{nm[2]}" offsetY="{nm[3]}"/>
    <scanSettings><objectiveSettings><objective>20</objective></objectiveSettings>
    <illuminationSettings><numericalAperture>0.4</numericalAperture>
    <illuminationSource>brightfield</illuminationSource>
    </illuminationSettings></scanSettings></image></collection></scn>"""
    tifffile.imwrite(
        path, pixels, bigtiff=True, tile=(64, 64), description=xml, metadata=None,
        resolution=(2e4, 2e4), resolutionunit="CENTIMETER",
    )  # fmt: skip
    return path


def read_labels(annotation, image, label_map=LABEL_MAP):
    """Return the label ID of every level-0 pixel, the areas by label ID, and the warning counts."""
    encoder = LabelEncoder(get_class_names(label_map), label_map)
    entry = Entry("slide", "patient", image, annotation)
    with Slide(image) as slide, open_labels(entry, encoder, slide) as labels:
        label_ids = labels.read_region(0, 0, *slide.size, 1)
        return label_ids, labels.compute_areas(), labels.warning_counts


def build_test_store(directory, manifest=None, dataset_toml=DATASET_TOML):
    """Build the tile store of `directory`, after writing `manifest` and `dataset_toml` if set."""
    if manifest:
        (directory / "manifest.csv").write_text(manifest)
        (directory / "dataset.toml").write_text(dataset_toml)
    return build_store(Folder(root=directory).catalog(), "segmentation", keep_unannotated=True)


def write_dataset(directory, patient_count=12, annotated_patients=range(99), splits=()):
    """Write two images per patient, with purple tumor, pink stroma and a strip of glass.

    The masks of `annotated_patients` are in `masks/`, and those of the others in `later/`.
    """
    rng, lines = np.random.default_rng(0), ["slide,patient,image,split"]
    for patient, index in np.ndindex(patient_count, 2):
        name, mask = f"p{patient:02}-{index}", np.full((64, 64 * rng.integers(1, 4)), 2, np.uint8)
        mask[: rng.integers(16, 48)] = 1
        mask[:, :8] = 0
        image = np.array([(245, 245, 245), PURPLE, PINK])[mask] + rng.normal(0, 4, 3)
        image += rng.normal(0, 3, (*mask.shape, 1))
        save_image(directory / f"images/{name}.png", image.clip(0, 255).astype(np.uint8))
        mask_directory = directory / ("masks" if patient in annotated_patients else "later")
        save_image(mask_directory / f"{name}.png", mask)
        split = splits[patient] if patient < len(splits) else ""
        lines.append(f"{name},p{patient:02},images/{name}.png,{split}")
    (directory / "masks").mkdir(exist_ok=True)
    (directory / "manifest.csv").write_text("\n".join(lines))
    (directory / "dataset.toml").write_text(f'annotations = "masks"\n{DATASET_TOML}')
    return directory
