from playshards.shard_tools.format.statistics import WithQuantiles, measure_quantiles  # MOVED  # noqa: F401
