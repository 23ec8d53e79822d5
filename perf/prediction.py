"""Times `predict` from a slide to its output files, excluding network construction."""

import json
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from timing import Comparison, measure_time

SCAN_MPP, CLASSES, PATCH_SIZE = 0.5, 7, 1024  # the models work at 1.0 µm
# The side of a tile and of the slide, at 1.0 µm. The last tiles lie half on the slide.
NETWORK_TILE, NETWORK_SLIDE_SIZE = 512, 1792
PROBE_TILE, PROBE_SLIDE_SIZE = 256, 2944


def write_dataset(directory, size, tile_size):
    """Write a slide of only tissue to `directory`, and an annotated copy of its corner."""
    from PIL import Image

    from pathal.datasets.adapters.synthetic import (
        StainProfile,
        generate_smooth_noise,
        render_tissue,
        write_pyramid,
    )
    from pathal.datasets.wsi.image_ops import resize_image

    rng = np.random.default_rng(0)
    ground_truth = (
        np.argmax(
            [
                generate_smooth_noise(rng, (PATCH_SIZE, PATCH_SIZE), 300, 300)
                for _ in range(CLASSES - 1)
            ],
            0,
        )
        + 1
    )
    patch = render_tissue(ground_truth, StainProfile(), rng)
    pixels = np.pad(patch, [(0, size - PATCH_SIZE), (0, size - PATCH_SIZE), (0, 0)], "reflect")
    write_pyramid(
        directory / "slide.tif", resize_image(pixels, 2 * size, 2 * size), SCAN_MPP, (1, 4, 16)
    )
    write_pyramid(
        directory / "corner.tif",
        resize_image(patch, 2 * PATCH_SIZE, 2 * PATCH_SIZE),
        SCAN_MPP,
        (1, 4),
    )
    Image.fromarray(ground_truth.astype(np.uint8)).save(directory / "corner.png")
    (directory / "manifest.csv").write_text("image,annotation\ncorner.tif,corner.png")
    classes = "".join(f'"class {value}" = [{value}]\n' for value in range(1, CLASSES))
    (directory / "dataset.toml").write_text(
        f"tile_size = {tile_size}\nmpp = 1.0\n[classes]\n{classes}"
    )


def prepare_network(directory):
    """Train a U-Net++ briefly on small tiles, and save it with `NETWORK_TILE` as tile size."""
    from pathal.cli.campaign import train
    from pathal.inference.model_file import read_model, write_model

    write_dataset(directory, NETWORK_SLIDE_SIZE, 128)
    path = directory / "model.safetensors"
    train(directory, path, "unetpp", ["training.steps=30"])
    saved = read_model(path)
    tiling = saved.metadata.tiling.model_copy(update={"tile_size": NETWORK_TILE})
    description = saved.metadata.model_copy(update={"tiling": tiling})
    write_model(path, replace(saved, metadata=description))


def prepare_probe(directory):
    from pathal.cli.campaign import train

    write_dataset(directory, PROBE_SLIDE_SIZE, PROBE_TILE)
    train(directory, directory / "model.safetensors")


def read_prediction(mask, geojson):
    """Return the first square millimetre of `mask`, asserting that `geojson` has polygons."""
    from PIL import Image

    assert json.loads(geojson.read_text())["features"]
    return np.asarray(Image.open(mask))[:PATCH_SIZE, :PATCH_SIZE]


def measure_pathal_prediction(directory):
    from pathal.inference.loading import load_predictor
    from pathal.inference.slides import predict_slides

    predictor = load_predictor(directory / "model.safetensors", {})
    size = predictor.tiling.tile_size
    list(predictor.predict_logits([(0, np.zeros((size, size, 3), np.uint8))]))  # to warm up
    with TemporaryDirectory() as temporary_directory:
        output_directory = Path(temporary_directory)
        seconds, _ = measure_time(
            lambda: predict_slides(predictor, [directory / "slide.tif"], output_directory),
            repeats=1,
        )
        return seconds, read_prediction(
            output_directory / "slide.predicted.tif", output_directory / "slide.predicted.geojson"
        )


def configure_torch():
    """Set pathal's thread count, and return the dtype that pathal uses on this CPU."""
    import torch

    from pathal.benchmark.learners.device import has_cpu_bf16
    from pathal.common.parallel import get_cpu_count

    torch.set_num_threads(get_cpu_count())
    torch.set_grad_enabled(False)
    return torch.bfloat16 if has_cpu_bf16() else torch.float32


def normalize_images(tiles):
    import torch

    mean, std = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])
    return ((torch.from_numpy(np.stack(tiles)) / 255 - mean) / std).permute(0, 3, 1, 2)


def measure_sliding_window(directory):
    """Time tiffslide, smp and OpenCV on pathal's windows, averaging overlapping logits."""
    import cv2
    import segmentation_models_pytorch as smp
    import torch
    from tiffslide import TiffSlide

    from pathal.inference.model_file import read_model
    from pathal.inference.sliding_window import create_window_axis

    dtype, size = configure_torch(), NETWORK_TILE
    net = smp.UnetPlusPlus("tu-efficientnet_b2.ra_in1k", encoder_weights=None, classes=CLASSES)
    state = read_model(directory / "model.safetensors").state_dict
    net.load_state_dict({name.removeprefix("net."): value for name, value in state.items()})
    net.eval().to(memory_format=torch.channels_last)

    def predict_logits(tile):
        with torch.autocast("cpu", torch.bfloat16, enabled=dtype == torch.bfloat16):
            return net(normalize_images([tile]))[0]

    def predict_slide(output_directory):
        total = torch.zeros(CLASSES, NETWORK_SLIDE_SIZE, NETWORK_SLIDE_SIZE)
        starts = create_window_axis(NETWORK_SLIDE_SIZE, size).starts.tolist()
        with TiffSlide(directory / "slide.tif") as slide:
            for y in starts:
                for x in starts:
                    region = slide.read_region((2 * x, 2 * y), 0, (2 * size,) * 2, as_array=True)
                    tile = cv2.resize(region, (size, size), interpolation=cv2.INTER_AREA)
                    total[:, y : y + size, x : x + size] += predict_logits(tile)
        classes = total.max(0).indices.byte().numpy()
        cv2.imwrite(str(output_directory / "mask.png"), classes)
        features = [
            f for class_id in range(1, CLASSES) for f in _extract_polygons(classes, class_id)
        ]
        (output_directory / "slide.geojson").write_text(json.dumps({"features": features}))

    predict_logits(np.zeros((size, size, 3), np.uint8))
    with TemporaryDirectory() as temporary_directory:
        seconds, _ = measure_time(lambda: predict_slide(Path(temporary_directory)), repeats=1)
        return seconds, read_prediction(
            Path(temporary_directory, "mask.png"), Path(temporary_directory, "slide.geojson")
        )


def _extract_polygons(classes, class_id):
    import cv2

    class_mask = (classes == class_id).view(np.uint8)
    rings, hierarchy = cv2.findContours(class_mask, cv2.RETR_CCOMP, cv2.CHAIN_APPROX_SIMPLE)
    polygons = {}
    for index, ring in enumerate(rings):
        parent = hierarchy[0, index, 3]
        points = ((ring[:, 0] + 0.5) / SCAN_MPP).tolist()
        polygons.setdefault(index if parent < 0 else parent, []).append(points)
    properties = {"classification": {"name": f"class {class_id}"}}
    return [{"geometry": {"coordinates": p}, "properties": properties} for p in polygons.values()]


def measure_bare_encoder(directory):
    """Time the timm encoder on non-overlapping tiles in memory.

    The returned class map is the campaign model's prediction for corner.tif, and is not timed.
    """
    import timm
    import torch

    from pathal.benchmark.learners.config import EncoderConfig
    from pathal.benchmark.learners.encoders.backends import _FAST_BLOCK_INDICES
    from pathal.campaign.train import train_campaign
    from pathal.datasets.wsi.slide import Slide

    dtype, size = configure_torch(), PROBE_TILE
    net = timm.create_model(EncoderConfig().name, num_classes=0, img_size=size).eval().to(dtype)
    net.blocks = net.blocks[: _FAST_BLOCK_INDICES[-1] + 1]  # as many as pathal runs by default
    with Slide(directory / "slide.tif") as slide:
        starts = range(0, 2 * PROBE_SLIDE_SIZE, 2 * size)
        tiles = [slide.read_region(x, y, size, size, 2) for y in starts for x in starts]
    batches = normalize_images(tiles).to(dtype).split(8)
    net(batches[0])
    seconds, _ = measure_time(lambda: [net(batch) for batch in batches], repeats=1)

    with torch.enable_grad():
        model, tiles_per_side = train_campaign(directory, {}).model, PATCH_SIZE // size
    logits = torch.cat(
        [batch_logits for _, batch_logits in model.predict_logits(np.arange(tiles_per_side**2))]
    )
    classes = torch.nn.functional.interpolate(logits, size).argmax(1).numpy()
    return seconds, classes.reshape(tiles_per_side, tiles_per_side, size, size).swapaxes(
        1, 2
    ).reshape(PATCH_SIZE, -1)


def are_class_maps_close(first, second):
    """Return whether over 90% of the pixels agree and no class covers half of the map."""
    return bool(
        (first == second).mean() > 0.9 and np.bincount(second.ravel()).max() < PATCH_SIZE**2 / 2
    )


COMPARISONS = [
    Comparison(
        name="predict-unetpp",
        description="`predict` with `unetpp`, a slide",
        measure_pathal=measure_pathal_prediction,
        baseline_name="tiffslide, smp and OpenCV",
        measure_baseline=measure_sliding_window,
        target=2,
        outputs_agree=are_class_maps_close,
        prepare=prepare_network,
    ),
    Comparison(
        name="predict-probe",
        description="`predict` with `probe`, a slide",
        measure_pathal=measure_pathal_prediction,
        baseline_name="the bare encoder",
        measure_baseline=measure_bare_encoder,
        target=1.25,
        outputs_agree=are_class_maps_close,
        prepare=prepare_probe,
        is_overhead_limit=True,
    ),
]
