"""The public dataset interface, and the import paths of the built-in datasets."""

from pathal.common.errors import DatasetError
from pathal.datasets.base import Catalog, Dataset, Entry, Task, Tiling

__all__ = ["BUILT_IN", "Catalog", "Dataset", "DatasetError", "Entry", "Task", "Tiling"]

BUILT_IN = {
    "synthetic-slides": "pathal.datasets.adapters.synthetic:SyntheticSlides",
    "synthetic-patches": "pathal.datasets.adapters.synthetic:SyntheticPatches",
    "folder": "pathal.datasets.manifest.dataset:Folder",
    "ebhi-seg": "pathal.datasets.adapters.ebhi:EbhiSeg",
    "tcga-crc": "pathal.datasets.adapters.tcga:TcgaCrc",
    "wns": "pathal.datasets.adapters.centres:Wns",
    "lmu": "pathal.datasets.adapters.centres:Lmu",
    "charite": "pathal.datasets.adapters.centres:Charite",
    "kameda": "pathal.datasets.adapters.centres:Kameda",
    "ukk": "pathal.datasets.adapters.centres:Ukk",
    "crag": "pathal.datasets.adapters.crag:Crag",
    "wsss4luad": "pathal.datasets.adapters.wsss4luad:Wsss4Luad",
    "tnbc": "pathal.datasets.adapters.tnbc:Tnbc",
    "class-folders": "pathal.datasets.adapters.patches:ClassFolders",
    "kather2016": "pathal.datasets.adapters.patches:Kather2016",
    "nct-crc": "pathal.datasets.adapters.patches:NctCrc",
    "idc": "pathal.datasets.adapters.idc:Idc",
}
