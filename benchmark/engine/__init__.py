"""The active learning loop and its components: tasks, query spaces, selection and training."""
