"""Tests of the mean training losses that `LossRecorder` computes."""

import torch

from pathal.benchmark.engine.loss_curve import LossRecorder


def test_compute_curve_averages_each_tenth_of_reused_tensor():
    recorder, loss = LossRecorder(), torch.zeros(())
    assert recorder.compute_curve() == []
    for step in range(1, 601):
        recorder.log_loss(step, loss.fill_(step if step < 600 else torch.inf))
    assert recorder.compute_curve() == [(step, step - 29.5) for step in range(60, 600, 60)]


def test_log_loss_does_not_synchronize_with_device():
    recorder = LossRecorder()
    for step in range(300):  # reading a value of a meta tensor raises an error
        recorder.log_loss(step, torch.empty((), device="meta", requires_grad=True))
    assert recorder._losses.is_meta and not recorder._losses.requires_grad
