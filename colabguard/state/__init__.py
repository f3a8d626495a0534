"""Variables in, changes out, and checkpoints."""
