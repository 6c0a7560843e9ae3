"""From evidence about a queue to its status, with no I/O."""
