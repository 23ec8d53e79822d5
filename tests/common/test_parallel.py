from itertools import count, islice

from pathal.common.parallel import map_with_prefetch


def test_map_with_prefetch_keeps_order_and_bounds_read_ahead():
    items = count()
    assert list(islice(map_with_prefetch(lambda x: x * x, items, 2), 4)) == [0, 1, 4, 9]
    assert next(items) == 4 + 2
