"""`make bench`: each workload beside its peers. docs/performance.md gives the method."""
