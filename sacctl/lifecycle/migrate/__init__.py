"""`migrate`: moving a queue's traffic to a new queue, in order."""
