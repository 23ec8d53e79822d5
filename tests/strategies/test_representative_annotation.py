from pools import create_named_strategy, create_small_pool, create_unit_vectors, select_indices


def test_representative_annotation_selects_representatives_first():
    # The tile at 30 degrees covers the pool best, but its cluster's center is at 10.
    angles = create_unit_vectors(-5, 10, 30, 85, 90, 95, 0, 15)
    pool = create_small_pool("openset", 8, budget=3, features=angles)
    selected = select_indices(create_named_strategy("ra", clusters=2), pool)
    assert selected[:2] == [1, 4] and len(selected) == 3
