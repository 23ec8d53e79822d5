"""pathal run --dataset examples/dataset.py:Biopsies --data DIR"""

from pathal.datasets import Catalog, Dataset, Entry, Tiling


class Biopsies(Dataset):
    """Our biopsies, as images with masks."""

    layout = "DIR/images/<patient>-<number>.png, and DIR/masks/ with the same names"

    def catalog(self) -> Catalog:
        entries = [
            Entry(image.stem, image.stem.split("-")[0], image, self.folder / "masks" / image.name)
            for image in sorted(self.folder.glob("images/*.png"))
        ]
        if not entries:
            raise self.missing()
        return Catalog(entries, {"tumor": [1], "stroma": [2]}, Tiling(tile_size=64))
