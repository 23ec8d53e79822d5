import numpy as np
import pytest
from pools import create_pixel_uncertainty, create_small_pool, create_unit_vectors, select_indices

from pathal.strategies.cover import Cover, compute_class_rarity

# Probabilities of background, class a and class b
CONFIDENT_A, CONFIDENT_B = [0.01, 0.98, 0.01], [0.01, 0.01, 0.98]
LIKELY_A, LIKELY_B = [0.1, 0.7, 0.2], [0.1, 0.2, 0.7]
A_OR_B = [0.1, 0.45, 0.45]
NARROW_WIDTH = 0.3  # a width at which tiles 60 degrees apart do not cover each other

parametrize_queries = pytest.mark.parametrize("query", ["patient", "tile", "point"])


def create_angular_pool(query, degrees, probabilities, **overrides):
    evidence = {
        "context": create_unit_vectors(*degrees),
        "uncertainty": create_pixel_uncertainty(*probabilities),
    }
    return create_small_pool("segmentation", len(degrees), query=query, **evidence, **overrides)


@parametrize_queries
def test_cover_prefers_uncertain_tile_to_larger_confident_cluster(query):
    pool = create_angular_pool(
        query, [0, 1, 2, 120], [CONFIDENT_A, CONFIDENT_A, CONFIDENT_A, A_OR_B]
    )
    assert select_indices(Cover(width=NARROW_WIDTH, rarity=False), pool) == [3]
    assert select_indices(Cover(width=NARROW_WIDTH, rarity=False, uncertainty=False), pool) == [1]


@parametrize_queries
def test_cover_prefers_rare_class_at_equal_uncertainty(query):
    pool = create_angular_pool(query, [0, 60, 120, 180, 240], [LIKELY_A] * 3 + [LIKELY_B, LIKELY_A])
    assert select_indices(Cover(width=NARROW_WIDTH), pool) == [3]


@parametrize_queries
def test_cover_skips_tiles_covered_by_labelled_set(query):
    degrees, probabilities = [0, 0, 1, 2, 120], [A_OR_B] * 5
    assert select_indices(
        Cover(), create_angular_pool(query, degrees, probabilities, labelled_classes=[1])
    ) == [4]
    assert select_indices(Cover(), create_angular_pool(query, degrees, probabilities)) != [4]


@parametrize_queries
def test_cover_selects_cluster_centers_by_descending_size(query):
    degrees = [115, 120, 125, -10, -5, 0, 5, 10, 240]
    assert select_indices(
        Cover(width=NARROW_WIDTH), create_angular_pool(query, degrees, [A_OR_B] * 9, budget=3)
    ) == [5, 1, 8]


def test_cover_selects_duplicates_if_width_is_zero():
    pool = create_angular_pool("tile", [0, 0, 120], [A_OR_B, A_OR_B, LIKELY_A], budget=2)
    assert select_indices(Cover(width=0, rarity=False), pool) == [0, 1]
    assert select_indices(Cover(rarity=False), pool) == [0, 2]


def test_cover_counts_background_uncertainty_for_points():
    pool = create_angular_pool("point", [0, 120], [[0.5, 0.5, 0], [0.02, 0.8, 0.18]])
    assert select_indices(Cover(width=NARROW_WIDTH, rarity=False), pool) == [0]


def test_cover_excludes_background_from_rarity_weighting():
    mostly_background = [0.7, 0.2, 0.1]
    points = [LIKELY_A] * 3 + [mostly_background] + [LIKELY_B] * 2
    assert select_indices(
        Cover(width=NARROW_WIDTH), create_angular_pool("point", range(0, 360, 60), points)
    )[0] in (4, 5)


def test_cover_ranks_patients_by_gain_per_cost():
    def select_first(costs):
        fields = {"unit_of_tile": [0, 0, 0, 1], "costs": np.array(costs), "budget": 4}
        evidence = {
            "context": create_unit_vectors(0, 90, 180, 270),
            "uncertainty": create_pixel_uncertainty(*[A_OR_B] * 4),
        }
        return select_indices(
            Cover(width=NARROW_WIDTH), create_small_pool("segmentation", 2, **fields, **evidence)
        )[0]

    assert [select_first([1, 1]), select_first([4, 1])] == [0, 1]


def test_class_rarity_sums_to_approximately_one_per_class():
    fractions = np.eye(2)[[0] * 900 + [1] * 100]
    rarity = compute_class_rarity(fractions, np.ones(1000), np.zeros((1000, 2)))
    assert [rarity[:900].sum(), rarity[900:].sum()] == pytest.approx([900 / 901, 100 / 101])
