import numpy as np
import pytest
import torch
from pools import create_named_strategy, create_small_pool, create_unit_vectors, select_indices
from torch.nn import functional

from pathal.strategies import eaoa


def test_energies_match_worked_values():
    logits = np.log([[2.0, 6.0, 3.0]])
    assert eaoa.compute_epistemic_energy(logits) == pytest.approx(np.log((1 + 3) / (2 + 6)))
    assert eaoa.compute_aleatoric_energy(logits) == pytest.approx(np.log((2 + 3) / 11))


def test_count_reverse_neighbors_divides_votes_by_relative_class_size():
    voters, candidates = create_unit_vectors(0, 10, 90), create_unit_vectors(5, 50, 95)
    votes = eaoa.count_reverse_neighbors(voters, np.array([0, 0, 2]), 3, 7 * candidates, 2)
    assert votes.tolist() == [[2, 0, 0], [2, 0, 2], [0, 0, 2]]


def test_fit_energy_layer_minimizes_paper_loss():
    rng = np.random.default_rng(100)
    classes = rng.integers(3, size=40)
    inputs = np.column_stack([2 * np.eye(3)[classes] + rng.normal(size=(40, 3)), np.ones(40)])
    weights = torch.tensor(eaoa.fit_energy_layer(inputs, classes), requires_grad=True)
    logits = torch.tensor(inputs) @ weights
    energy = -logits[:, :2].logsumexp(1)
    violations = (energy[classes < 2] + 25).relu(), (-7 - energy[classes == 2]).relu()
    loss = functional.cross_entropy(logits, torch.tensor(classes))
    loss += 0.01 * sum(values.square().mean() for values in violations)
    (loss + 2.5e-4 * (weights - torch.eye(4, 3)).square().sum()).backward()
    assert weights.grad.abs().max() < 1e-3


def test_eaoa_selects_most_uncertain_target_patch_per_class():
    # Each class has a confident target, an ambiguous target and a more ambiguous non-target.
    true_classes = np.array([0, 1, 2, 3, 0, 0, 3, 1, 1, 3, 2, 2, 3])
    logits = np.eye(3)[[0] * 7 + [1] * 3 + [2] * 3] * np.c_[[0] * 4 + [9, 1, 0.5] * 3]
    pool = create_small_pool(
        "openset", 13, [0, 1, 2, 3], budget=3, map_batches=logits,
        detector_logits=5 * np.eye(4)[true_classes], embeddings=np.eye(4)[true_classes],
    )  # fmt: skip
    strategy = create_named_strategy("eaoa", candidates=2, neighbors=2)
    assert sorted(select_indices(strategy, pool)) == [5, 8, 11]


@pytest.mark.parametrize(
    ("k", "target_count", "expected_k"), [(5, 14, 6), (5, 13, 5), (5, 11, 5), (5, 10, 4), (1, 0, 1)]
)
def test_eaoa_adjusts_k_by_precision_of_last_selection(k, target_count, expected_k):
    labelled_classes = [0, 1] + [2] * target_count + [3] * (20 - target_count)
    pool = create_small_pool("openset", 30, labelled_classes, memory={"k": k, "counts": [2, 2]})
    select_indices(create_named_strategy("eaoa"), pool)
    assert pool.memory["k"] == expected_k
