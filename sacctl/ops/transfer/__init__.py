"""Moving messages from one queue to the tail of another, in order and without loss."""
