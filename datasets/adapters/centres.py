"""The five external cohorts of the SHAL paper."""

from pathlib import Path

from pathal.datasets.adapters.tcga import SHAL_CLASSES, SHAL_TILING, Mpp, find_polygon_files
from pathal.datasets.base import Catalog, Dataset, Entry
from pathal.datasets.file_search import find_files, match_labels

# Mask values of the SemiCOL challenge. Three have no SHAL class and are ignored: mucin (8),
# blood (9), and submucosa, vessels and adventitial fat together (4).
_MASK_VALUES = {
    "tumor": [1],
    "mucosa": [2],
    "stroma": [3],
    "muscle": [5],
    "lymphocytes": [6],
    "necrosis": [7],
    "background": [10],
}
_LABEL_MAP = {
    name: [*SHAL_CLASSES.get(name, []), *_MASK_VALUES.get(name, [])]
    for name in ("background", *SHAL_CLASSES)
} | {"ignore": [4, 8, 9]}


class Centre(Dataset):
    """Base class of the cohorts, which hold whole slides or tiles exported from QuPath."""

    source = "Not public: ask the centre, or the organisers of the SemiCOL challenge."
    layout = (
        "slides with a .geojson or .xml of the same name, or exported tiles as "
        "DIR/<case>/image/<name>.png with DIR/<case>/mask/<name>-labelled.png"
    )

    export_mpp: float = 0.5  # the resolution of exported tiles
    mpp: Mpp | None = None  # overrides the resolution in the metadata of whole slides

    def catalog(self) -> Catalog:
        paths = find_files(self.folder)
        masks = [path for path in paths if path.parent.name.lower() == "mask"]
        images = sorted({*paths} - {*masks})
        if not images:
            raise self.missing()
        labels = match_labels(images, [*masks, *find_polygon_files(self.folder)])
        entries = [self._create_entry(image, labels.get(image)) for image in images]
        return Catalog(entries, _LABEL_MAP, SHAL_TILING)

    def _create_entry(self, image: Path, annotation: Path | None) -> Entry:
        if image.parent.name.lower() != "image":
            return Entry(image.stem, image.stem, image, annotation, mpp=self.mpp)
        patient = image.stem.partition(" [")[0] if " [" in image.stem else image.parents[1].name
        return Entry(f"{patient}/{image.stem}", patient, image, annotation, mpp=self.export_mpp)


class Wns(Centre):
    """External cohort: Wiener Neustadt."""


class Lmu(Centre):
    """External cohort: Ludwig Maximilian University of Munich."""


class Charite(Centre):
    """External cohort: Charité, Berlin."""


class Kameda(Centre):
    """External cohort: Kameda Medical Center."""


class Ukk(Centre):
    """External cohort: University Hospital Cologne."""
