"""Where a worker's messages go. `destination.py` says what each kind has to do."""
