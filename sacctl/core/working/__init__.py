"""A worker's decisions: events in, orders out, and no I/O."""
