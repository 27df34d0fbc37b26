from playshards.pipeline.windows.subsets import Episode as Episode  # MOVED
