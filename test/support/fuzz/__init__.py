"""A seeded fuzzer: every call must give the right answer or a clear error. Run by `make fuzz`."""
