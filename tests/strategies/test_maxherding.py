import pytest
from pools import create_named_strategy, create_small_pool, create_unit_vectors, select_indices


@pytest.mark.parametrize(("query", "expected"), [("point", 1), ("tile", 2)])
def test_maxherding_uses_narrower_kernel_for_points(query, expected):
    # A narrow kernel finds the tight cluster, and a wide one the center of all points.
    pool = create_small_pool(
        "segmentation", 5, query=query, context=create_unit_vectors(-5, 0, 40, 80, 120)
    )
    assert select_indices(create_named_strategy("maxherding"), pool) == [expected]
