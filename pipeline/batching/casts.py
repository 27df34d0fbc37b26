from playshards.pipeline.batching.processing import PixelRange, check_casts  # noqa: F401  # MOVED
