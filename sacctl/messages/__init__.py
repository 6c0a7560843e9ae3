"""`publish`, `peek`, `park` and `replay`."""
