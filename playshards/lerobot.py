"""LeRobot's batches from any source, under a short name. LeRobot itself is not needed."""

from playshards.pipeline.lerobot.loader import LeRobotLoader, make_loader

__all__ = ["LeRobotLoader", "make_loader"]
