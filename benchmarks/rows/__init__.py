"""The workloads, each with its peers. Importing a file adds its rows to the benchmark."""
