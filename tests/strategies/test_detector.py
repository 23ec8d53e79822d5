from pools import (
    NEAR_UNIFORM,
    ONE_HOT,
    SKEWED,
    TIED,
    create_named_strategy,
    create_pixel_uncertainty,
    create_small_pool,
    create_unit_vectors,
    select_indices,
)


def test_detector_selects_highest_entropy_in_shortlist():
    uncertainty = create_pixel_uncertainty(ONE_HOT, ONE_HOT, ONE_HOT, SKEWED, TIED, NEAR_UNIFORM)
    angles = create_unit_vectors(0, 180, 10, 30, 90, 170)
    pool = create_small_pool(
        "openset", 6, labelled_classes=[0, 3], context=angles, uncertainty=uncertainty
    )
    assert select_indices(create_named_strategy("detector"), pool) == [3]
