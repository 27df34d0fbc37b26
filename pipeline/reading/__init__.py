"""Frames by row: straight from the shards, or from waves that are held in memory."""
