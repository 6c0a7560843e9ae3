"""The worker's state machine. Events go in and actions come out, and there is no I/O here."""
