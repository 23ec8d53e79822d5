"""The model file, and prediction on new slides and patches with the model that it stores."""
