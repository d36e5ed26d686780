"""What the user gave: the model, the target, the samples and the original's answers."""
