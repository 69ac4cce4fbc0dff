"""Clocks, reports and pictures, and the commands that stand beside `make bench`."""
