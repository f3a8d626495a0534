"""What runs inside the guarded processes."""
