"""This machine: processes, files and the sandbox's nodes."""
