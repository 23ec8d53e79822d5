"""The learner interface, the built-in learners and the components that they share."""
