import numpy as np
from pools import create_named_strategy, create_small_pool, select_indices


def test_lfosa_ranks_high_logit_components_first_and_non_targets_last():
    # The detector's class and top logit. Class 1's high logits are below class 0's low ones.
    top_logits = [
        (0, 5),
        (0, 9),
        (0, 5.1),
        (0, 9.1),
        (1, 1),
        (1, 3),
        (1, 1.1),
        (1, 3.1),
        (3, 20),
        (3, 2),
    ]
    logits = np.array([np.eye(4)[index] * logit for index, logit in top_logits])
    selected = select_indices(
        create_named_strategy("lfosa"),
        create_small_pool("openset", 10, budget=10, detector_logits=logits),
    )
    assert selected[:4] == [3, 1, 7, 5] and selected[8:] == [9, 8]
