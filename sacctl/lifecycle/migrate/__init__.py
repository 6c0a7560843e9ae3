"""`migrate`: move the traffic of a queue, OLD, to another, NEW, in order."""
