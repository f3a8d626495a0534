"""The remedies for PyTorch. Each has an `instrument(probe)`, and the package's table lists them in order."""
