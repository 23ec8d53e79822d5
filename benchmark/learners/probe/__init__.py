"""The default learner: a small head on the cached features of a frozen encoder."""
