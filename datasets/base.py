"""The dataset interface: a `Dataset` lists its images and their labels in a `Catalog`."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Literal

from pydantic import BaseModel, ConfigDict, Field

from pathal.common.errors import DatasetError
from pathal.datasets.download import download_archive
from pathal.datasets.label_map import LabelMap

Task = Literal["segmentation", "openset"]
UnannotatedPolicy = Literal["ignore", "background"]
SPLITS = ("pool", "validation", "test", "external")
RESERVED_COHORTS = ("pool", "validation", "test", "query")  # values of `cohort` in results.csv
MIN_TILE_SIZE, MAX_TILE_SIZE = 16, 4096


class Tiling(BaseModel):
    """Parameters for dividing images into tiles. A config's `[tiling]` table overrides them.

    Attributes:
        tile_size: The edge length of a tile in pixels, from 16 to 4096.
        mpp: The resolution of a tile in µm per pixel, or None for each image's native resolution.
        min_tissue: The minimum tissue fraction of a tile. Tiles with less are discarded.
    """

    model_config = ConfigDict(frozen=True, extra="forbid")

    tile_size: int = Field(512, ge=MIN_TILE_SIZE, le=MAX_TILE_SIZE)
    mpp: float | None = Field(None, ge=0.05, le=20)
    min_tissue: float = Field(0.1, ge=0, le=1)


@dataclass(frozen=True)
class LabelFile:
    """A mask or a file of polygon annotations.

    Attributes:
        path: The path of the file.
        class_name: For a binary mask, the class of all its non-zero pixels; otherwise empty.
    """

    path: Path
    class_name: str = ""


@dataclass(frozen=True)
class Entry:
    """One slide or patch with its labels. It corresponds to a row of `manifest.csv`.

    Attributes:
        slide: The identifier of the image, unique within the catalog.
        patient: The patient identifier. All images of a patient are in the same split.
        image: The path of the whole-slide image or plain image.
        annotation: The path of its mask or polygon annotations, for segmentation.
        split: "pool", "validation", "test" or "external"; empty to have it assigned at random.
        cohort: The name of the external cohort, if `split` is "external".
        mpp: The image's resolution in µm per pixel. It overrides the file's metadata.
        label: The class name of a patch, for the open-set task.
        legend: A label map that replaces `Catalog.legend` for this image.
        additional_annotations: Label files that are read together with `annotation`.
        negative: Whether the image was reviewed and contains only background.
    """

    slide: str
    patient: str
    image: Path
    annotation: Path | None = None
    split: str = ""
    cohort: str = ""
    mpp: float | None = None
    label: str = ""
    legend: LabelMap | None = None
    additional_annotations: tuple[LabelFile, ...] = ()
    negative: bool = False

    @property
    def label_files(self) -> tuple[LabelFile, ...]:
        """All label files: `annotation`, if set, followed by `additional_annotations`."""
        primary_files = (LabelFile(self.annotation),) if self.annotation else ()
        return primary_files + self.additional_annotations


@dataclass(frozen=True)
class Catalog:
    """The images of a dataset, and the parameters for reading their labels.

    Segmentation requires `legend`. The open-set task requires each entry's `label` instead.

    Attributes:
        entries: One entry for each image.
        legend: Maps each class name to its annotation names, mask values, "low..high" value
            ranges or "#rrggbb" colors, as in `{"tumor": ["Tumor", 1]}`.
        tiling: The default tiling parameters.
        unannotated: Whether unannotated tissue is excluded ("ignore") or is "background".
        merges: Maps an external cohort's name to its merged classes, and each of those to the
            model classes that are scored as it.
        notes: Messages about the dataset, which are shown to the user and in reports.
        has_auto_mpp: Whether a foundation model's resolution replaces `tiling.mpp`.
        from_manifest: Whether the entries come from a manifest that the user can edit. If so,
            duplicate images are errors, and partially declared splits are filled at random.
    """

    entries: list[Entry]
    legend: LabelMap = field(default_factory=dict)
    tiling: Tiling = field(default_factory=Tiling)
    unannotated: UnannotatedPolicy = "ignore"
    merges: Mapping[str, Mapping[str, list[str]]] = field(default_factory=dict)
    notes: tuple[str, ...] = ()
    from_manifest: bool = False
    has_auto_mpp: bool = False


@dataclass(frozen=True)
class Archive:
    """A downloadable ZIP archive.

    Attributes:
        url: The URL of the archive.
        md5: Its MD5 checksum in hexadecimal.
        directory_name: The name of its single top-level directory.
    """

    url: str
    md5: str
    directory_name: str


class Dataset(BaseModel, ABC):
    """Base class of dataset adapters.

    A subclass implements `catalog`. Its pydantic fields become the config's `[options]`, and the
    first line of its docstring is shown by `pathal list`.

    Attributes:
        task: "segmentation" or "openset".
        source: The authors, licence and download location, shown in errors and reports.
        layout: A description of the expected directory layout, shown in errors.
        synthetic: Whether the data is generated. Reports state this.
        defaults: Default config values. Presets and the user's settings override them.
        variants: Additional defaults for each value of `openset.setting` or `budget.query`.
        root: The dataset directory, from `--data`.
    """

    model_config = ConfigDict(frozen=True, extra="forbid")

    task: ClassVar[Task] = "segmentation"
    source: ClassVar[str] = ""
    layout: ClassVar[str] = ""
    synthetic: ClassVar[bool] = False
    defaults: ClassVar[dict[str, Any]] = {}
    variants: ClassVar[dict[str, dict[str, Any]]] = {}

    root: Path | None = None

    @abstractmethod
    def catalog(self) -> Catalog:
        """List the dataset's images and labels.

        Returns:
            The catalog, with its entries in a deterministic order.

        Raises:
            DatasetError: If files are missing or do not follow `layout`. See `missing`.
        """

    @property
    def folder(self) -> Path:
        """The dataset directory `root`, after checking that it exists.

        Raises:
            DatasetError: If `root` is None or is not a directory.
        """
        if self.root is None:
            raise self.missing("this dataset needs --data DIR")
        if not self.root.is_dir():
            raise self.missing(f"{self.root}: no such directory")
        return self.root

    def missing(self, problem: str = "") -> DatasetError:
        """Create the error for missing files, as in `raise self.missing()`.

        Args:
            problem: The first line of the message. By default it says that `root` has no images.

        Returns:
            An error whose message also gives `layout`, `source` and the download option.
        """
        lines = [problem or f"{self.root}: no images in the expected layout"]
        if self.layout:
            lines.append(f"Expected layout: {self.layout}")
        if self.source:
            lines.append(f"Source: {self.source}")
        if self.list_archives():
            lines.append("Add --download to download it into the --data directory.")
        return DatasetError("\n".join(lines))

    def list_archives(self) -> list[Archive]:
        """List the archives that `download` retrieves.

        Returns:
            The archives; empty unless a subclass overrides this method.
        """
        return []

    def download(self) -> None:
        """Download, verify and extract each archive whose directory is not yet in `root`.

        Raises:
            DatasetError: If the dataset has no archives, `root` is None, a download fails or a
                checksum does not match.
        """
        if not self.list_archives() or self.root is None:
            raise self.missing("--download supports only nct-crc and kather2016, with --data DIR")
        for archive in self.list_archives():
            download_archive(archive.url, archive.md5, self.root / archive.directory_name)
