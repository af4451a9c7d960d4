"""The command line, and the measuring tools that it shares with `benchmarks/`."""
