"""This machine: child processes, files, output and HTTP connections."""
