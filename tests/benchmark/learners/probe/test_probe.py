"""Tests of the probe, on small images whose classes differ in color."""

import copy
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from files import write_dataset
from PIL import Image
from sklearn.linear_model import LogisticRegression
from studies import read_study_csv, run_small_study
from torch.nn.functional import interpolate

from pathal.benchmark.engine.evaluation import compute_confusion_matrix
from pathal.benchmark.engine.tasks import MaskOracle
from pathal.benchmark.engine.training import Trainer
from pathal.benchmark.learners.config import EncoderConfig, Runtime
from pathal.benchmark.learners.contract import Inputs
from pathal.benchmark.learners.encoders.color_features import load_color_features
from pathal.benchmark.learners.encoders.features import Features
from pathal.benchmark.learners.encoders.pixel_features import PixelFeatureReader
from pathal.benchmark.learners.labels import PatchLabels, Points
from pathal.benchmark.learners.probe.learner import Adam, Probe
from pathal.benchmark.learners.probe.logistic_regression import fit_logistic_regression
from pathal.benchmark.learners.probe.pixel_head import compute_context_weight, compute_pixel_loss
from pathal.benchmark.learners.probe.sampling import sample_pixels
from pathal.benchmark.learners.uncertainty import compute_uncertainty
from pathal.common.array_cache import RowArray
from pathal.datasets import Catalog, Entry, Tiling
from pathal.datasets.tile_store import build_store

TILE_SIZE, TILE_COUNT = 64, 12
TRAIN_TILES, TEST_TILES = np.arange(8), np.arange(8, TILE_COUNT)
CLASS_COLORS = np.array([[235, 190, 215], [90, 50, 150], [200, 60, 70]])


def build_store_from_masks(directory, masks):
    rng, entries = np.random.default_rng(0), []
    for index, mask in enumerate(masks):
        image = (CLASS_COLORS[mask] + rng.normal(0, 8, (*mask.shape, 3))).clip(0, 255)
        paths = directory / f"{index}.png", directory / f"{index}-mask.png"
        for array, path in zip((image, mask), paths, strict=True):
            Image.fromarray(array.astype(np.uint8)).save(path)
        entries.append(Entry(f"{index:03}", str(index), *paths))
    label_map = {"background": [0], "nucleus": [1], "blood": [2]}
    catalog = Catalog(entries, label_map, Tiling(tile_size=TILE_SIZE, min_tissue=0))
    return build_store(catalog, "segmentation")


def create_inputs(task, images, context, tokens=None):
    inputs = Inputs(task, images, TRAIN_TILES, EncoderConfig(), Runtime())
    load_colors = partial(load_color_features, images)
    vars(inputs)["features"] = Features(context, context, tokens, {}, load_colors)
    return inputs


def sample_points(tiles, count):
    rng = np.random.default_rng(0)
    return Points(rng.choice(tiles, count), *rng.integers(TILE_SIZE, size=(2, count)))


def label_points(oracle, points):
    labels = oracle.get_training_labels(np.arange(TILE_COUNT))
    masks = np.stack([labels.mask(tile) for tile in range(TILE_COUNT)]).astype(np.intp)
    classes = masks[points.tiles, points.rows, points.columns]
    return oracle.get_training_labels(np.zeros(0, np.intp)).replace_points(points, classes)


def train_probe(inputs, labels, **settings):
    return Trainer(Probe(stain_copies=0, **settings), inputs, 100).fit(labels, 1)


def predict_test_tiles(model):
    return model(model.load(TEST_TILES))


def compute_foreground_dice(model, oracle):
    matrix = compute_confusion_matrix(model, oracle.get_ground_truth(TEST_TILES))
    return (2 * matrix.diagonal() / (matrix.sum(0) + matrix.sum(1)))[1:]


@pytest.fixture(scope="module")
def disks(tmp_path_factory):
    """Create disks smaller than a token, with noise tokens and contexts, and distinct colors."""
    rng, masks = np.random.default_rng(100), np.zeros((TILE_COUNT, TILE_SIZE, TILE_SIZE), int)
    rows, columns = np.indices((TILE_SIZE, TILE_SIZE))
    for mask in masks:
        for class_id in (1, 2) * 4:
            row, column = rng.integers(TILE_SIZE, size=2)
            mask[np.hypot(rows - row, columns - column) < 7] = class_id
    store = build_store_from_masks(tmp_path_factory.mktemp("disks"), masks)
    shapes = (TILE_COUNT, 6), (TILE_COUNT, 16, 5)
    context, tokens = (RowArray(rng.normal(size=shape).astype("f2")) for shape in shapes)
    inputs = create_inputs("segmentation", store.images, context, tokens)
    return SimpleNamespace(inputs=inputs, oracle=MaskOracle(store, "ignore"))


@pytest.fixture(scope="module")
def model(disks):
    return train_probe(disks.inputs, disks.oracle.get_training_labels(TRAIN_TILES))


def test_probe_learns_sub_token_shapes_from_masks(disks, model):
    assert compute_foreground_dice(model, disks.oracle).min() > 0.85


def test_probe_learns_sub_token_shapes_from_points(disks):
    model = train_probe(disks.inputs, label_points(disks.oracle, sample_points(TRAIN_TILES, 300)))
    assert compute_foreground_dice(model, disks.oracle).min() > 0.8


def test_probe_learns_with_convolutional_encoder(tmp_path):
    settings = {"data": write_dataset(tmp_path / "data"), "encoder": {"name": "resnet18.a1_in1k"}}
    results = read_study_csv(run_small_study(tmp_path / "study", "folder", **settings))
    query = "strategy == 'full' and cohort == 'test' and `class` == 'all' and metric == 'dice'"
    assert results.query(query).value.min() > 0.7


def test_pixel_head_forward_equals_upsampled_point_logits(model):
    rows, columns = np.indices((16, 16)).reshape(2, -1) * 4
    point_logits = model.predict_points(Points(np.full(256, 9), rows, columns), TILE_SIZE)[0]
    expected = interpolate(point_logits.T.view(1, 3, 16, 16), 32, mode="bilinear")
    assert torch.allclose(predict_test_tiles(model)[1], expected[0], atol=1e-3)


def test_read_points_interpolates_tokens_like_torch(disks):
    features, points = disks.inputs.features, sample_points(TILE_COUNT, 200)
    tokens = features.load("tokens", np.arange(TILE_COUNT)).float()
    maps = interpolate(tokens.mT.unflatten(2, (4, 4)), 16, mode="bilinear")
    expected = maps[points.tiles, :, points.rows // 4, points.columns // 4]
    actual = PixelFeatureReader(features, TILE_SIZE).read_points(points, 6).tokens
    assert torch.allclose(actual, expected, atol=1e-5)


@torch.no_grad()
def test_pixel_head_dropout_samples_vary_around_deterministic_logits(model):
    batch = model.load(TEST_TILES)
    expected = model.last_layer(batch)[0].flatten(2)
    assert torch.allclose(next(model.sample(batch, 1, 0))[:, 0], expected, atol=1e-5)
    assert torch.allclose(next(model.sample(batch, 4000, 0)).mean(1), expected, atol=0.1)
    assert (compute_uncertainty(model, TEST_TILES, 10, 0).bald > 1e-4).all()


def test_pixel_head_state_dict_restores_predictions(disks, model):
    restored_model = Probe().build(disks.inputs, 3)
    restored_model.load_state_dict(model.state_dict())
    assert torch.equal(predict_test_tiles(restored_model), predict_test_tiles(model))


@pytest.mark.parametrize(
    "setting",
    [
        {"steps": 5},
        {"batch_size": 5},
        {"tokens_per_tile": 3},
        {"context_dims": 2},
        {"hidden": 0},
        {"learning_rate": 0.1},
        {"weight_decay": 5},
        {"dropout": 0},
    ],
    ids=str,
)
def test_probe_predictions_depend_on_each_setting(disks, setting):
    def compute_logits(**settings):
        labels = disks.oracle.get_training_labels(TRAIN_TILES)
        return predict_test_tiles(train_probe(disks.inputs, labels, **{"steps": 4} | settings))

    assert torch.equal(compute_logits(), compute_logits())
    assert not torch.equal(compute_logits(**setting), compute_logits())


def test_sample_pixels_includes_single_pixel_class_while_reading_few_tiles(tmp_path):
    masks = np.zeros((60, TILE_SIZE, TILE_SIZE), int)
    masks[:, :20], masks[37, 40, 41] = 1, 2
    oracle = MaskOracle(build_store_from_masks(tmp_path, masks), "ignore")
    labels = oracle.get_training_labels(np.arange(60))

    samples = sample_pixels(labels, 80, 8, 16, np.random.default_rng(0))

    points = samples.points
    assert (masks[points.tiles, points.rows, points.columns] == samples.classes).all()
    assert set(samples.classes) == {0, 1, 2}
    assert len(set(points.tiles)) < 15


def test_sample_pixels_uses_only_masks_and_point_labels(disks):
    points = sample_points(TEST_TILES, 6)
    labels = disks.oracle.get_training_labels(TRAIN_TILES[:2]).replace_points(points, np.full(6, 2))

    samples = sample_pixels(labels, 4000, 8, 16, np.random.default_rng(0))

    is_point = samples.points.tiles > 1
    expected_pixels = set(points.to_flat_indices(TILE_SIZE))
    assert set(samples.points[is_point].to_flat_indices(TILE_SIZE)) == expected_pixels
    assert (samples.classes[is_point] == 2).all()
    assert set(samples.points.tiles[~is_point]) == {0, 1}


def test_pixel_loss_matches_worked_value():
    probabilities, targets = torch.tensor([[0.8, 0.4], [0.2, 0.6]]), torch.eye(2)
    cross_entropy, dice = -np.log([0.8, 0.6]).mean(), 2 * 0.6 / (3 * 0.2 + 0.6 + 1)
    loss = compute_pixel_loss(probabilities.log(), targets, areas=torch.tensor([3.0, 1.0]))
    assert loss.item() == pytest.approx(cross_entropy + 1 - dice, abs=1e-5)


def test_point_features_are_more_similar_within_a_class(disks):
    points = sample_points(TILE_COUNT, 400)
    vectors = disks.inputs.compute_point_features(points)
    is_nucleus = label_points(disks.oracle, points).point_classes == 1
    assert (vectors @ vectors.T).diagonal() == pytest.approx(1, abs=1e-5)
    similarities = vectors[is_nucleus] @ vectors.T
    assert similarities[:, is_nucleus].mean() > similarities[:, ~is_nucleus].mean() + 0.2


def test_patch_head_learns_rare_class():
    rng = np.random.default_rng(100)
    classes = np.where(np.arange(6000) % 100 == 0, 2, np.arange(6000) % 2)
    context = RowArray((8 * np.eye(10)[classes] + rng.normal(size=(6000, 10))).astype("f2"))
    train_labels, test_labels = (
        PatchLabels(tiles, 3, classes[tiles]) for tiles in np.split(np.arange(6000), 2)
    )

    model = train_probe(create_inputs("openset", None, context), train_labels)

    matrix = compute_confusion_matrix(model, test_labels)
    assert matrix.sum(1).tolist() == [1470, 1500, 30]
    assert (matrix.diagonal() / matrix.sum(1)).min() > 0.9


@pytest.mark.parametrize("temperature", [1, 0.5])
def test_fit_logistic_regression_matches_scikit_learn(temperature):
    rng = np.random.default_rng(100)
    classes, weights = rng.choice(3, 200, p=[0.6, 0.3, 0.1]), np.array([0.5, 1, 4])
    inputs = rng.normal(size=(200, 6)) + np.eye(6)[classes]
    targets = (np.eye(3) * weights)[classes]
    fit = fit_logistic_regression(inputs, targets, np.zeros((3, 7)), 0.05, temperature, 100)
    reference = LogisticRegression(alpha=0.05 * targets.sum(), tol=1e-8)
    reference.fit(inputs / temperature, classes, weights[classes])
    assert fit.coefficients[:, :-1] == pytest.approx(reference.coef_, abs=0.02)
    assert fit.coefficients[:, -1] / temperature == pytest.approx(reference.intercept_, abs=0.02)
    assert fit.losses == sorted(fit.losses, reverse=True)
    assert 3 < len(fit.losses) < 30


def test_adam_matches_torch_with_l2_penalty_on_weights_only():
    torch.manual_seed(0)
    x, layer = torch.randn(20, 4), torch.nn.Linear(4, 3)
    reference, parameters = copy.deepcopy(layer), list(layer.parameters())
    optimizer = Adam(parameters, l2_coefficient=0.3)
    groups = [{"params": [reference.weight], "weight_decay": 0.3}, {"params": [reference.bias]}]
    reference_optimizer = torch.optim.Adam(groups, lr=0.05, betas=(0.9, 0.99))
    for _ in range(30):
        optimizer.step(torch.autograd.grad(layer(x).cos().mean(), parameters), 0.05)
        reference_optimizer.zero_grad()
        reference(x).cos().mean().backward()
        reference_optimizer.step()
    assert torch.allclose(layer(x), reference(x), atol=1e-5)


@pytest.mark.parametrize(
    ("counts", "expected"),
    [
        ([[900, 100], [900, 100]], 0),  # nuclei: the same mixture in each tile
        ([[700, 300], [300, 700]], 0.54),  # kappa 0.16, of 0.3
        ([[900, 100, 0], [900, 0, 100]], 1),  # the foreground class is a property of the tile
        ([[1, 0], [0, 1], [1, 0]], 1),  # agreement is undefined for single points
        ([[5, 0], [7, 0]], 1),
    ],
)
def test_context_weight_depends_on_label_agreement_within_tiles(counts, expected):
    assert compute_context_weight(np.array(counts, float)) == pytest.approx(expected, abs=0.04)
