"""Tests of the adapters of public segmentation datasets."""

from dataclasses import replace

import numpy as np
from files import create_textured_image, save_image
from PIL import Image

from pathal.datasets import Tiling
from pathal.datasets.adapters.centres import Ukk
from pathal.datasets.adapters.crag import Crag
from pathal.datasets.adapters.tnbc import Tnbc
from pathal.datasets.adapters.wsss4luad import Wsss4Luad
from pathal.datasets.tile_store import build_store


def save_pil_image(path, image):
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path)


def test_wsss4luad_keeps_labelled_pixels_on_glass(tmp_path):
    values = np.full((270, 300), 3, np.uint8)
    values[:10], values[10:30], values[-3:] = 0, 1, 2
    mask = Image.fromarray(values, "P")
    mask.putpalette([0, 64, 128, 64, 128, 0, 243, 152, 0, 255, 255, 255])
    for directory_name in ("2.validation", "3.testing"):
        save_pil_image(
            tmp_path / directory_name / "img/00.png", Image.new("RGB", (300, 270), "white")
        )
        save_pil_image(tmp_path / directory_name / "mask/00.png", mask)

    store = build_store(Wsss4Luad(root=tmp_path).catalog(), "segmentation")

    row_counts = dict(zip(store.classes, store.counts.sum(0) / 600, strict=False))
    assert row_counts == {"background": 237, "tumour": 10, "stroma": 20, "normal": 3}
    assert store.tiles.patient.nunique() == 2
    entries = Wsss4Luad(root=tmp_path, challenge_split=True).catalog().entries
    assert [entry.split for entry in entries] == ["", "test"]


def test_tnbc_groups_images_by_patient(tmp_path):
    values = np.zeros((512, 512), np.uint8)
    values[250:260, 250:260] = 255
    for name in ("01_1", "01_2", "02_1"):
        save_pil_image(
            tmp_path / f"Slide_{name[:2]}/{name}.png", Image.new("RGBA", (512, 512), "pink")
        )
        save_pil_image(tmp_path / f"GT_{name[:2]}/{name}.png", Image.fromarray(values))

    store = build_store(Tnbc(root=tmp_path).catalog(), "segmentation")

    assert store.tiles.groupby("patient").size().to_dict() == {"01": 8, "02": 4}
    assert store.counts.sum(0)[:2].tolist() == [3 * (512**2 - 100), 300]


def test_centre_ignores_semicol_value_4(tmp_path):
    save_image(tmp_path / "c1/image/t.png", create_textured_image(64, 64, 0))
    save_image(tmp_path / "c1/mask/t-labelled.png", np.repeat(np.uint8([[1, 4]]), 2, 0))
    catalog = replace(Ukk(root=tmp_path).catalog(), tiling=Tiling(tile_size=64))
    store = build_store(catalog, "segmentation")
    assert store.counts.sum() == store.counts[0, store.classes.index("tumor")] == 64 * 32


def test_crag_tiles_are_resampled_from_native_mpp(tmp_path):
    save_image(tmp_path / "train/Images/a.png", create_textured_image(200, 200, 0))
    save_image(tmp_path / "train/Annotation/a.png", np.full((200, 200), 9, np.uint8))
    catalog = replace(Crag(root=tmp_path).catalog(), tiling=Tiling(tile_size=128, mpp=1))
    assert build_store(catalog, "segmentation").counts[:, 1].sum() == 110**2
