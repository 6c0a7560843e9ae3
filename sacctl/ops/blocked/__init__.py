"""Getting a blocked queue moving: `peek`, `park` and `replay`."""
