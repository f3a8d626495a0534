"""Moving PyTorch's state between processes, into checkpoints, and off the card."""
