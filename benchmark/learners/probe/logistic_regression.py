"""Fits a multinomial logistic regression by L-BFGS, on all examples at once."""

from dataclasses import dataclass

import numpy as np
lazy from scipy.optimize import minimize

from pathal.common.types import FloatArray

_GRADIENT_TOLERANCE = 1e-3  # of the largest component


@dataclass(frozen=True)
class LogisticFit:
    """The result of `fit_logistic_regression`."""

    coefficients: FloatArray  # (class, channel + 1); the last column is the bias
    losses: list[float]  # the objective after each iteration


def fit_logistic_regression(
    inputs: FloatArray,
    targets: FloatArray,
    initial: FloatArray,
    l2_coefficient: float,
    temperature: float,
    max_iterations: int,
) -> LogisticFit:
    """Minimize the weighted mean cross-entropy plus `l2_coefficient` / 2 · |weights|².

    Args:
        inputs: The examples, of shape (example, channel).
        targets: Each example's one-hot class times its weight, of shape (example, class).
        initial: The `LogisticFit.coefficients` to start from.
        l2_coefficient: The penalty on the weights. The biases have none.
        temperature: The divisor of the logits.
        max_iterations: The limit, if the gradient does not vanish earlier.
    """
    x = np.pad(inputs.astype(np.float32), ((0, 0), (0, 1)), constant_values=1) / temperature
    targets = np.ascontiguousarray(targets.T / targets.sum(), np.float32)
    example_weights = targets.sum(0)
    penalties = np.append(np.full(inputs.shape[1], l2_coefficient), 0)

    def compute_loss_and_gradient(parameters: FloatArray) -> tuple[float, FloatArray]:
        coefficients = parameters.reshape(initial.shape)
        logits = np.ascontiguousarray((x @ coefficients.T.astype(np.float32)).T)
        logits -= logits.max(0)
        exponentials = np.exp(logits)
        sums, decay = exponentials.sum(0), penalties * coefficients
        loss = np.log(sums) @ example_weights - np.vdot(targets, logits)
        gradient = (exponentials * (example_weights / sums) - targets) @ x
        return float(loss + np.vdot(decay, coefficients) / 2), (gradient + decay).ravel()

    losses: list[float] = []
    result = minimize(
        compute_loss_and_gradient,
        initial.ravel().astype(float),
        method="L-BFGS-B",
        jac=True,
        callback=lambda intermediate_result: losses.append(intermediate_result.fun),
        options={"maxiter": max_iterations, "gtol": _GRADIENT_TOLERANCE, "maxcor": 5},
    )
    return LogisticFit(result.x.reshape(initial.shape), losses)
