"""A worker's decisions: events in, actions out, and no I/O."""
