"""Running a model without training it: log-probabilities, KL and generation, local or served."""
