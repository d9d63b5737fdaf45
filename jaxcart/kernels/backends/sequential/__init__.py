"""The sequential backend, for CPUs: native loops over nodes and over their rows."""
