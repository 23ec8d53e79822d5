"""Tests of the model file that `train` writes, and of the checks made when it is loaded."""

import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import safetensors.torch
import tifffile
import torch
from files import write_dataset
from labs import CampaignDriver, create_patch_directory
from PIL import Image
from tiny_encoders import create_tiny_encoder

from pathal.benchmark.learners.config import EncoderConfig
from pathal.benchmark.learners.encoders import weights as encoder_weights
from pathal.benchmark.learners.probe.learner import Probe
from pathal.campaign.train import train_campaign
from pathal.cli.campaign import predict, train
from pathal.common.errors import PathalError
from pathal.inference.loading import _build_config, load_predictor
from pathal.inference.model_file import (
    hash_encoder_network,
    hash_pretrained_weights,
    read_model,
    write_model,
)

EXAMPLE_LEARNER = Path(__file__).parents[2] / "examples/learner.py"
STORED_DIRECTORY = Path(__file__).parents[1] / "stored/model-1"
TINY_NETWORK_OVERRIDES = [
    "runtime.threads=1",
    "training.encoder=test_resnet",
    "training.steps=2",
    "training.batch_size=2",
]


@pytest.fixture(scope="module")
def trained_model(tmp_path_factory):
    """Return a campaign of 4 annotated patients, its model path and required --set values."""
    directory = tmp_path_factory.mktemp("secret-directory")
    lab = CampaignDriver(
        write_dataset(directory, 6, annotated_patients=range(4)), tmp_path_factory.getbasetemp()
    )
    lab.run_suggest(1, training={"steps": 60})
    model = directory / "model.safetensors"
    train(directory, model, set_=["runtime.precision=fp32", "tracking.uri=https://me:hunter2@host"])
    return lab, model, [f"encoder.weights={lab.settings['encoder']['weights']}"]


def test_predict_segments_unseen_images(trained_model, tmp_path):
    _, model, overrides = trained_model
    other = write_dataset(tmp_path / "other", 8) / "images/p07-1.png"
    predict(model, [other], tmp_path / "out", set_=overrides)
    expected = np.asarray(Image.open(tmp_path / "other/masks/p07-1.png"))
    actual = tifffile.imread(tmp_path / "out/p07-1.predicted.tif")
    assert (actual == expected)[expected > 0].mean() > 0.8


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_load_predictor_reproduces_trained_logits(trained_model, precision):
    lab, model, _ = trained_model
    campaign = train_campaign(lab.directory, {"runtime": {"precision": "fp32"}})
    tiles = np.arange(len(campaign.inputs.images))
    expected = torch.cat([logits for _, logits in campaign.model.predict_logits(tiles)])
    weights = lab.settings["encoder"]["weights"]
    predictor = load_predictor(
        model, {"encoder": {"weights": weights}, "runtime": {"precision": precision}}
    )
    actual = predictor.predict_logits((tile, campaign.inputs.images[tile]) for tile in tiles)
    actual = torch.stack([logits for _, logits in actual])
    tolerance = {"fp32": 0.002, "bf16": 0.05}[precision] * expected.abs().max()
    assert (actual - expected).abs().max() < tolerance


def test_model_file_omits_paths_credentials_patients_and_device(trained_model):
    lab, model, _ = trained_model
    content = model.read_bytes()
    secrets = [str(lab.directory.parent), "secret-directory", "hunter2", "p01", "fp32", "device"]
    assert [word for word in secrets if word.encode() in content] == []
    metadata = read_model(model).metadata
    assert metadata.classes == ("background", "tumor", "stroma")
    assert metadata.provenance["versions"]["torch"] in torch.__version__


def test_load_predictor_requires_matching_local_weights(trained_model, tmp_path):
    lab, model, _ = trained_model
    with pytest.raises(PathalError, match=r"--set encoder\.weights="):
        load_predictor(model, {})
    state = safetensors.torch.load_file(lab.settings["encoder"]["weights"])
    safetensors.torch.save_file(state, tmp_path / "copy.safetensors", {"saved": "again"})
    assert load_predictor(model, {"encoder": {"weights": tmp_path / "copy.safetensors"}})
    state["norm.bias"][0] += 1e-3
    safetensors.torch.save_file(state, tmp_path / "other.safetensors")
    with pytest.raises(PathalError, match="encoder weights that differ"):
        load_predictor(model, {"encoder": {"weights": tmp_path / "other.safetensors"}})
    with pytest.raises(PathalError, match=r"tiling\.mpp cannot be changed"):
        load_predictor(model, {"tiling": {"mpp": 2}})


@pytest.mark.parametrize(
    "changes", [{"weights": "a third file"}, {"network": ""}], ids=["format 2", "format 1"]
)
def test_load_predictor_accepts_equivalent_weights_file(trained_model, tmp_path, changes):
    lab, model, _ = trained_model
    state = safetensors.torch.load_file(lab.settings["encoder"]["weights"])
    state |= {"head.weight": torch.ones(9, 24), "head.bias": torch.ones(9)}
    safetensors.torch.save_file(state, path := tmp_path / "published.safetensors")
    model = write_edited_model(model, tmp_path, **changes)
    assert load_predictor(model, {"encoder": {"weights": path}})


def test_hash_encoder_network_equals_digest_of_downloaded_transformers_model(tmp_path):
    transformers = pytest.importorskip("transformers")
    config = transformers.ViTConfig(hidden_size=8, num_hidden_layers=1, num_attention_heads=2)
    transformers.ViTForImageClassification(config).save_pretrained(tmp_path)
    published = EncoderConfig(name="hf-hub:a/b", weights=tmp_path / "model.safetensors")
    downloaded = published.model_copy(update={"weights": tmp_path / "cached.safetensors"})
    network = encoder_weights.load_network(published)
    encoder_weights.save_weights(network.state_dict(), downloaded.weights)
    expected = hash_pretrained_weights(Probe(), downloaded)
    assert hash_pretrained_weights(Probe(), published) != expected
    assert hash_encoder_network(Probe(), published) == expected
    assert hash_encoder_network(Probe(), downloaded) == expected


@pytest.mark.parametrize("options", [{"depth": 10**6}, {"layers": [99] * 3}, {"embed_dim": 10**6}])
def test_load_predictor_rejects_oversized_encoder_before_building_it(
    trained_model, tmp_path, monkeypatch, options
):
    lab, model, _ = trained_model
    encoder = read_model(model).metadata.encoder | {"options": options}
    path = write_edited_model(model, tmp_path, encoder=encoder)
    monkeypatch.delattr("timm.create_model")
    with pytest.raises(PathalError, match=rf"{path.name}: encoder\.options\..* exceeds the limit"):
        load_predictor(path, {"encoder": {"weights": lab.settings["encoder"]["weights"]}})


def test_load_predictor_detects_changed_hub_weights(trained_model, tmp_path, monkeypatch):
    lab, model, _ = trained_model
    hub_model = write_edited_model(model, tmp_path, withheld={})
    network = torch.nn.Linear(1, 1)
    network.state_dict = lambda: safetensors.torch.load_file(lab.settings["encoder"]["weights"])
    monkeypatch.setattr(encoder_weights, "_download_model", lambda *_: network)
    monkeypatch.setenv("PATHAL_CACHE", str(tmp_path / "one machine"))
    assert load_predictor(hub_model, {})
    other_state = {key: value + 1 for key, value in network.state_dict().items()}
    network.state_dict = lambda: other_state
    monkeypatch.setenv("PATHAL_CACHE", str(tmp_path / "another"))
    with pytest.raises(PathalError, match="differ from those published as vit_small"):
        load_predictor(hub_model, {})


def write_edited_model(model, directory, **changes):
    saved_model = read_model(model)
    metadata = saved_model.metadata.model_copy(update=changes)
    write_model(directory / "edited.safetensors", replace(saved_model, metadata=metadata))
    return directory / "edited.safetensors"


def test_load_predictor_adds_logit_offsets(trained_model, tmp_path):
    lab, model, _ = trained_model
    settings = {"encoder": {"weights": lab.settings["encoder"]["weights"]}}
    edited = write_edited_model(model, tmp_path, logit_offsets=(0.5, -1.0, 2.0))
    tiles = [(0, np.asarray(Image.open(lab.directory / "images/p00-0.png"))[:, :64])]
    before, after = (
        next(load_predictor(path, settings).predict_logits(tiles))[1] for path in (model, edited)
    )
    assert torch.allclose((after - before).movedim(0, 2), torch.tensor([0.5, -1, 2]), atol=1e-4)
    with pytest.raises(PathalError, match="invalid model metadata"):
        read_model(write_edited_model(model, tmp_path, logit_offsets=(0.5,)))


def test_load_predictor_never_executes_code_named_in_file(trained_model, tmp_path):
    _, model, _ = trained_model
    (tmp_path / "code.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with pytest.raises(PathalError, match="never runs code"):
        load_predictor(write_edited_model(model, tmp_path, learner=f"{tmp_path}/code.py:Name"), {})
    for options in ({"trust_remote_code": True}, {"attn_implementation": "some/kernel"}):
        with pytest.raises(PathalError, match="files or code"):
            load_predictor(
                write_edited_model(model, tmp_path, encoder={"options": options}, withheld={}), {}
            )
    assert not (tmp_path / "ran").exists()


INVALID_FILES = {
    "empty": (lambda content: b"", "corrupt"),
    "truncated": (lambda content: content[:-9], "corrupt"),
    "weight": (lambda content: content[:-9] + bytes([content[-9] ^ 1]) + content[-8:], "corrupt"),
    "class name": (lambda content: content.replace(b"stroma", b"strome", 1), "corrupt"),
    "newer": (lambda content: content.replace(b'format\\": 2', b'format\\": 7'), "newer pathal"),
    "text": (lambda content: b"slide,class\na,b\n", "not a model file"),
    "foreign": (lambda content: safetensors.torch.save({"a": torch.ones(1)}), "not a model that"),
}


@pytest.mark.parametrize("case", INVALID_FILES)
def test_model_file_is_neither_loaded_nor_overwritten_if_invalid(trained_model, tmp_path, case):
    (lab, model, _), (corrupt, message) = trained_model, INVALID_FILES[case]
    (path := tmp_path / "m.safetensors").write_bytes(content := corrupt(model.read_bytes()))
    with pytest.raises(PathalError, match=rf"m\.safetensors: .*{message}"):
        load_predictor(path, {})
    with pytest.raises(PathalError, match="not overwritten"):
        train(lab.directory, path)
    assert path.read_bytes() == content


def test_train_overwrites_model_reproducibly(trained_model, tmp_path):
    lab, model, _ = trained_model
    path = write_edited_model(model, tmp_path, classes=("a", "b", "c"))
    train(lab.directory, path, set_=["runtime.precision=fp32"])
    assert path.read_bytes() == model.read_bytes()


def test_predict_requires_unchanged_custom_learner(trained_model, tmp_path):
    lab, model = trained_model[0], tmp_path / "m.safetensors"
    image = lab.directory / "images/p05-0.png"
    source_path = Path(shutil.copy(EXAMPLE_LEARNER, tmp_path))
    source_path.write_text(
        source_path.read_text().replace("steps: int = 50", "steps: int = 50\n    api_key: str = ''")
    )
    train(lab.directory, model, f"{source_path}:Colours", ["training.api_key=hunter2"])
    assert b"hunter2" not in model.read_bytes() and str(tmp_path).encode() not in model.read_bytes()
    with pytest.raises(PathalError, match=r"--learner FILE\.py:Colours"):
        predict(model, [image], tmp_path / "out")
    overrides = {"learner": f"{source_path}:Colours", "set_": ["training.api_key=other"]}
    predict(model, [image], tmp_path / "out", **overrides)
    expected = np.asarray(Image.open(lab.directory / "later/p05-0.png"))
    assert (tifffile.imread(tmp_path / "out/p05-0.predicted.tif") == expected)[expected > 0].all()
    source_path.write_text(source_path.read_text().replace("/ 64", "/ 32"))
    with pytest.raises(PathalError, match="has changed since"):
        predict(model, [image], tmp_path / "out", **overrides)


def test_train_rejects_model_with_state_outside_state_dict(trained_model, tmp_path):
    source = EXAMPLE_LEARNER.read_text().replace("self.head(batch)", "self.head(batch) * self.sign")
    source = source.replace("super().__init__()", "super().__init__()\n        self.sign = 1")
    (tmp_path / "learner.py").write_text(source + "        model.sign = -1\n")
    with pytest.raises(PathalError, match="state_dict"):
        train(
            trained_model[0].directory, tmp_path / "m.safetensors", f"{tmp_path}/learner.py:Colours"
        )
    assert not (tmp_path / "m.safetensors").exists()


def test_predict_loads_network_without_initial_weights(trained_model, tmp_path):
    lab, model = trained_model[0], tmp_path / "m.safetensors"
    initial_weights = create_tiny_encoder(tmp_path, "test_resnet", {})["weights"]
    network_overrides = [
        *TINY_NETWORK_OVERRIDES,
        f"training.weights={initial_weights}",
        "training.architecture=unet",
    ]
    train(lab.directory, model, "unetpp", network_overrides)
    initial_weights.unlink()
    predict(
        model, [lab.directory / "images/p05-0.png"], tmp_path / "out", set_=["runtime.threads=1"]
    )
    areas = pd.read_csv(tmp_path / "out/areas.csv")
    assert areas.pixels.sum() > 0.8 * np.prod(Image.open(lab.directory / "images/p05-0.png").size)


@pytest.mark.parametrize("learner", ["probe", "resnet18"])
def test_predict_writes_class_table_for_patch_model(tmp_path, tmp_path_factory, learner):
    directory = create_patch_directory(tmp_path / "patches", 6)
    lab = CampaignDriver(directory, tmp_path_factory.getbasetemp())
    model = tmp_path / "m.safetensors"
    lab.run_suggest(1, openset={"targets": ["purple", "pink"]})
    classes = {"purple": "purple", "pink": "pink", "green": "none of these"}
    lines = [f"{c}/{c}-{i}.png,{name}" for c, name in classes.items() for i in range(4)]
    lab.write_answers("all.csv", "slide,class", *lines)
    network_overrides = [
        *TINY_NETWORK_OVERRIDES,
        "training.pretrained=false",
        "training.steps=40",
        "training.batch_size=12",
        "training.size=32",
    ]
    train(lab.directory, model, learner, network_overrides if learner == "resnet18" else [])
    (lab.directory / "broken.png").write_text("no image")
    overrides = (
        [f"encoder.weights={lab.settings['encoder']['weights']}"] if learner == "probe" else []
    )
    with pytest.raises(PathalError, match=r"broken\.png"):
        predict(model, [lab.directory], tmp_path / "out", set_=[*overrides, "runtime.threads=1"])
    actual = pd.read_csv(tmp_path / "out/classes.csv")
    assert len(actual) == 18
    assert actual["class"].tolist() == [classes[name.split("/")[0]] for name in actual.slide]


def test_predict_reproduces_stored_format_1_output(tmp_path):
    """Check that the stored probe, trained on `write_dataset` data, reproduces expected.png."""
    weights = f"encoder.weights={STORED_DIRECTORY / 'encoder.safetensors'}"
    predict(
        STORED_DIRECTORY / "model.safetensors",
        [STORED_DIRECTORY / "image.png"],
        tmp_path,
        set_=[weights],
    )
    actual = tifffile.imread(tmp_path / "image.predicted.tif")
    expected = np.asarray(Image.open(STORED_DIRECTORY / "expected.png"))
    assert (actual == expected).mean() > 0.97 and {1, 2} <= set(expected.ravel())


def test_predict_reproduces_stored_format_2_output(tmp_path):
    """Check the mask and areas of an image whose last 16 columns are black fill (label 255)."""
    directory = STORED_DIRECTORY.with_name("model-2")
    weights = f"encoder.weights={STORED_DIRECTORY / 'encoder.safetensors'}"
    predict(directory / "model.safetensors", [directory / "image.png"], tmp_path, set_=[weights])
    actual = tifffile.imread(tmp_path / "image.predicted.tif")
    expected = np.asarray(Image.open(directory / "expected.png"))
    assert (actual == expected).mean() > 0.97 and (actual[:, -16:] == 255).all()
    areas = pd.read_csv(tmp_path / "areas.csv").set_index("class")
    assert areas.tissue_fraction.sum() == pytest.approx(1)
    ratios = (areas.tissue_fraction / areas.pixels).drop("background")
    assert ratios.min() == pytest.approx(ratios.max()) and areas.out_of_distribution.max() < 0.5


def test_predict_flags_out_of_distribution_slide(trained_model, tmp_path, capsys):
    lab, model, overrides = trained_model
    pixels = np.random.default_rng(100).integers(-60, 60, (128, 128, 1)) + np.array([150, 100, 60])
    Image.fromarray(pixels.astype(np.uint8)).save(tmp_path / "brown.png")
    images = [tmp_path / "brown.png", lab.directory / "images/p05-0.png"]
    predict(model, images, tmp_path / "out", set_=overrides)
    assert "training tiles on: brown (100%). Do not rely" in capsys.readouterr().out
    fractions = pd.read_csv(tmp_path / "out/areas.csv").groupby("slide").out_of_distribution.max()
    assert fractions["brown"] == 1 and fractions["p05-0"] < 0.5


def test_format_1_model_disables_fast_encoder_and_artifact_removal():
    metadata = read_model(STORED_DIRECTORY / "model.safetensors").metadata
    encoder = metadata.encoder | {"name": EncoderConfig().name, "options": {}}
    config = _build_config(metadata.model_copy(update={"encoder": encoder}), {})
    assert EncoderConfig().is_fast and not config.encoder.is_fast
    assert not metadata.erases_artifacts
