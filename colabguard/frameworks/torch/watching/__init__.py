"""Watching PyTorch: loaders, steps, and what a step needs. Only a loader's sizes are ever changed here."""
