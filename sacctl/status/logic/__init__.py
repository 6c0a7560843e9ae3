"""From the evidence about a queue to its status and findings. There is no I/O here."""
