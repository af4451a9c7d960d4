"""The suites that run on a CPU, and the report that writes their results into the docs."""
