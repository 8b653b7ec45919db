"""What a model makes of a row: token counts, likelihoods, predictions and generations."""
