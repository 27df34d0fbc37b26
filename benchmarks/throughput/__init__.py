"""Throughput of our loaders beside their yardsticks and peers: `python -m benchmarks.throughput`."""
