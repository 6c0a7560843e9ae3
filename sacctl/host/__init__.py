"""This machine: the clock, the event loop, child processes, files, output and an HTTP server."""
