"""Tests of loading encoders by name, from the hub and from local weights."""

import json
import subprocess
import sys

import pytest
import timm
import torch
from pydantic import ValidationError
from safetensors.torch import load_file, save_file
from studies import run_small_study
from timm.layers import SwiGLUPacked
from tiny_encoders import RUNTIME, TINY_VIT_OPTIONS, create_tiny_encoder

from pathal.benchmark.learners.config import EncoderConfig
from pathal.benchmark.learners.encoders.feature_cache import hash_encoder
from pathal.benchmark.learners.encoders.features import FeatureExtractor
from pathal.benchmark.learners.encoders.registry import ENCODER_SUMMARIES
from pathal.benchmark.learners.encoders.weights import create_backbone, load_timm_weights
from pathal.common.errors import StudyError

IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
INCEPTION = (0.5,) * 3, (0.5,) * 3
OPTIMUS = (0.707223, 0.578729, 0.703617), (0.211883, 0.230117, 0.177517)
SWIGLU = {"init_values": 1e-5, "mlp_layer": SwiGLUPacked, "act_layer": torch.nn.SiLU}
VIRCHOW = SWIGLU | {"mlp_ratio": 5.3375, "global_pool": ""}
UNI2 = SWIGLU | {"mlp_ratio": 2.66667 * 2, "no_embed_class": True, "reg_tokens": 8}
# The architecture, arguments and normalization that each model card specifies.
TIMM_CARDS = {
    "uni": ("vit_large_patch16_224", {"init_values": 1e-5}, IMAGENET),
    "uni2-h": ("vit_giant_patch14_224", UNI2, IMAGENET),
    "virchow": ("vit_huge_patch14_224", VIRCHOW, IMAGENET),
    "virchow2": ("vit_huge_patch14_224", VIRCHOW | {"reg_tokens": 4}, IMAGENET),
    "h-optimus-0": ("vit_giant_patch14_reg4_dinov2", {"init_values": 1e-5}, OPTIMUS),
    "prov-gigapath": ("vit_giant_patch14_dinov2", {"patch_size": 16}, IMAGENET),
}
TRANSFORMERS_CARDS = {
    "phikon": ("vit", {"patch_size": 16}, IMAGENET),
    "phikon-v2": ("dinov2", {"patch_size": 16}, IMAGENET),
    "midnight": ("dinov2", {"patch_size": 14, "use_swiglu_ffn": True}, INCEPTION),
}
TINY_TRANSFORMER = {"hidden_size": 24, "num_hidden_layers": 4, "num_attention_heads": 2}
IMAGES = torch.randint(256, (2, 3, 224, 224), generator=torch.Generator().manual_seed(100)).byte()


@pytest.fixture(autouse=True)
def disable_gradients():
    with torch.no_grad():
        yield


@pytest.fixture
def transformers():
    return pytest.importorskip("transformers")


def normalize_images(mean_and_std):
    mean, std = (torch.tensor(values)[:, None, None] for values in mean_and_std)
    return (IMAGES / 255 - mean) / std


def perturb_weights(model):
    """Add noise to the weights, because newly initialized transformer blocks are near-identities."""
    torch.manual_seed(100)
    for parameter in model.parameters():
        parameter.add_(0.1 * torch.randn_like(parameter))
    return model.eval()


def extract_features(size=224, **settings):
    return FeatureExtractor(EncoderConfig(**settings), RUNTIME, size)(IMAGES[..., :size, :size])


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=1e-5)


def test_encoder_registry_matches_model_cards_and_imports_without_torch():
    assert {*ENCODER_SUMMARIES} == {*TIMM_CARDS, *TRANSFORMERS_CARDS}
    module = "pathal.benchmark.learners.encoders.registry"
    code = f"import sys, {module}; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("name", TIMM_CARDS)
def test_registered_timm_encoder_matches_model_card(tmp_path, name):
    architecture, arguments, mean_and_std = TIMM_CARDS[name]
    arguments = arguments | TINY_VIT_OPTIONS
    model = timm.create_model(architecture, num_classes=0, img_size=224, **arguments)
    save_file(perturb_weights(model).state_dict(), path := tmp_path / "w.safetensors")
    pooled, _, tokens = extract_features(name=name.upper(), weights=path, options=TINY_VIT_OPTIONS)
    images = normalize_images(mean_and_std)
    expected = model(images)
    patch_tokens = model.forward_features(images)[:, 1 + arguments.get("reg_tokens", 0) :]
    if name.startswith("virchow"):
        expected = torch.cat([expected[:, 0], patch_tokens.mean(1)], 1)
    assert_close(pooled, expected)
    assert_close(tokens[..., 24:], patch_tokens[:, -tokens.shape[1] :])


@pytest.mark.parametrize(
    ("name", "millions"), list(zip(TIMM_CARDS, (303, 681, 632, 632, 1135, 1135), strict=True))
)
def test_registered_timm_encoder_has_published_parameter_count(name, millions):
    with torch.device("meta"):
        model = create_backbone(EncoderConfig(name=name), pretrained=False)
    assert sum(p.numel() for p in model.parameters()) / 1e6 == pytest.approx(millions, abs=1)


@pytest.mark.parametrize("name", TRANSFORMERS_CARDS)
def test_registered_transformers_encoder_matches_model_card(tmp_path, transformers, name):
    model_type, arguments, mean_and_std = TRANSFORMERS_CARDS[name]
    config = transformers.AutoConfig.for_model(model_type, **TINY_TRANSFORMER, **arguments)
    model = perturb_weights(transformers.AutoModel.from_config(config))
    model.save_pretrained(tmp_path)
    pooled, _, tokens = extract_features(name=name, weights=tmp_path / "model.safetensors")
    hidden_state = model(normalize_images(mean_and_std)).last_hidden_state
    mean_token = [hidden_state[:, 1:].mean(1)] if name == "midnight" else []
    assert_close(pooled, torch.cat([hidden_state[:, 0], *mean_token], 1))
    assert_close(tokens[..., 24:], hidden_state[:, 1:])


@pytest.mark.parametrize(
    ("model_type", "arguments", "grid_size"),
    [
        ("dinov2_with_registers", TINY_TRANSFORMER | {"patch_size": 16}, 4),
        (
            "clip",
            {
                "vision_config": TINY_TRANSFORMER,
                "text_config": TINY_TRANSFORMER | {"vocab_size": 9},
            },
            2,
        ),
        ("resnet", {"embedding_size": 8, "hidden_sizes": [8] * 4, "depths": [1] * 4}, 4),
        ("convnext", {"hidden_sizes": [8] * 4, "depths": [1] * 4}, 4),
        ("swin", {"embed_dim": 6, "depths": [1] * 4, "num_heads": [1] * 4, "window_size": 2}, 2),
    ],
)
def test_transformers_backend_supports_other_architectures(
    tmp_path, transformers, model_type, arguments, grid_size
):
    config = transformers.AutoConfig.for_model(model_type, **arguments)
    model = perturb_weights(transformers.AutoModel.from_config(config))
    model.save_pretrained(tmp_path)
    preprocessor_config = {"image_mean": OPTIMUS[0], "image_std": OPTIMUS[1]}
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(preprocessor_config))
    path = tmp_path / "model.safetensors"
    pooled, _, tokens = extract_features(64, name="hf-hub:a/b", weights=path)
    options = {"interpolate_pos_encoding": True} if model_type == "clip" else {}
    images = normalize_images(OPTIMUS)[..., :64, :64]
    output = getattr(model, "vision_model", model)(images, **options)
    assert_close(pooled, output.pooler_output.flatten(1))
    assert tokens.shape[1] == grid_size**2


def test_downloaded_dinov2_features_match_transformers(transformers):
    name = "facebook/dinov2-small"
    pooled, _, tokens = extract_features(112, name=f"hf-hub:{name}")
    processor = transformers.AutoImageProcessor.from_pretrained(name)
    batch = processor(IMAGES[..., :112, :112], do_resize=False, do_center_crop=False)
    model = transformers.AutoModel.from_pretrained(name)
    output = model(torch.stack(list(batch.pixel_values)), output_hidden_states=True)
    layers = [model.layernorm(output.hidden_states[6]), output.last_hidden_state]
    assert_close(pooled, output.pooler_output)
    assert_close(tokens, torch.cat(layers, 2)[:, 1:])


def test_timm_backend_uses_config_file_beside_local_weights(tmp_path):
    path = create_tiny_encoder(tmp_path)["weights"]
    config = {"architecture": "vit_small_patch16_224", "model_args": TINY_VIT_OPTIONS}
    model = timm.create_model(config["architecture"], num_classes=0, **TINY_VIT_OPTIONS).eval()
    model.load_state_dict(load_file(path))
    hashes = set()
    for mean, std in (OPTIMUS, IMAGENET):
        config["pretrained_cfg"] = {"mean": mean, "std": std}
        (tmp_path / "config.json").write_text(json.dumps(config))
        pooled = extract_features(name="hf-hub:a/b", weights=path)[0]
        assert_close(pooled, model(normalize_images((mean, std))))
        hashes.add(hash_encoder(EncoderConfig(name="hf-hub:a/b", weights=path), 224))
    assert len(hashes) == 2


def test_create_backbone_prefers_local_weights_to_hub_weights(tmp_path):
    state_dict = timm.create_model("resnet18", num_classes=0).state_dict()
    save_file(state_dict, path := tmp_path / "w.safetensors")
    model = create_backbone(EncoderConfig(name="hf-hub:timm/resnet18.a1_in1k", weights=path))
    assert torch.equal(model.conv1.weight, state_dict["conv1.weight"])


def test_feature_extractor_uses_configured_mean_and_std(tmp_path):
    settings = create_tiny_encoder(tmp_path)
    pooled = extract_features(**settings, mean=OPTIMUS[0], std="0.211883, 0.230117, 0.177517")[0]
    model = create_backbone(EncoderConfig(**settings)).eval()
    assert_close(pooled, model(normalize_images(OPTIMUS)))


@pytest.mark.parametrize(
    "settings", [{"mean": INCEPTION[0]}, {"mean": (180, 148, 179), "std": INCEPTION[1]}]
)
def test_encoder_config_rejects_invalid_normalization(settings):
    with pytest.raises(ValidationError):
        EncoderConfig(**settings)


@pytest.mark.parametrize("name", ["test_resnet", "test_vit", "test_efficientnet"])
@pytest.mark.parametrize("mismatch", ["prefixed keys", "missing key", "unexpected key"])
def test_timm_loading_rejects_mismatched_weights(tmp_path, name, mismatch):
    encoder = EncoderConfig(**create_tiny_encoder(tmp_path, name, {}))
    create_backbone(encoder)
    state_dict = load_file(encoder.weights)
    key = next(key for key in state_dict if key.startswith(("blocks", "layer")) and "weight" in key)
    if mismatch == "prefixed keys":
        state_dict = {f"student.{key}": tensor for key, tensor in state_dict.items()}
    elif mismatch == "missing key":
        del state_dict[key]
    else:
        state_dict[key.replace(".0.", ".9.", 1)] = torch.ones(1)
    save_file(state_dict, path := tmp_path / "mismatched.safetensors")
    encoder = encoder.model_copy(update={"weights": path})
    with pytest.raises(StudyError, match=r"mismatched\.safetensors: does not load"):
        create_backbone(encoder)
    with pytest.raises(StudyError, match="does not load"), load_timm_weights(encoder) as arguments:
        timm.create_model(name, pretrained=True, features_only=True, **arguments)  # as in U-Net++


def test_transformers_loading_rejects_mismatched_weights(tmp_path, transformers):
    config = transformers.AutoConfig.for_model("dinov2", **TINY_TRANSFORMER)
    transformers.AutoModel.from_config(config).save_pretrained(tmp_path)
    with pytest.raises(StudyError, match="it lacks"):
        extract_features(name="phikon-v2", weights=create_tiny_encoder(tmp_path)["weights"])


@pytest.mark.parametrize(
    ("encoder", "message"),
    [
        ({"name": "no_such_model"}, "--set encoder.weights=FILE"),
        ({"weights": "w.pt"}, "safetensors"),
        ({"weights": "w.safetensors"}, "does not load"),
    ],
)
def test_run_study_raises_on_unavailable_weights(tmp_path, monkeypatch, encoder, message):
    monkeypatch.chdir(tmp_path)
    for filename in ("w.pt", "w.safetensors"):
        (tmp_path / filename).write_text("no weights")
    with pytest.raises(StudyError, match=message):
        run_small_study(tmp_path / "study", "openset", encoder=encoder)
