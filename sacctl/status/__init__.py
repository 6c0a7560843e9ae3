"""`status`, `check`, `wait` and `exporter`: asking the broker and the workers about queues."""
