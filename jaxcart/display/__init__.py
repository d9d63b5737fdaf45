"""Displaying a fitted tree: as text, as a table of rules, in DOT, and with matplotlib."""
