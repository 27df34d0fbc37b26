"""Any data as LeRobot's samples, for its trainer or for a loop of one's own."""

from typing import TYPE_CHECKING

from playshards.lazy_names import lazy_exports

if TYPE_CHECKING:
    from playshards.pipeline.lerobot.loader import LeRobotLoader as LeRobotLoader
    from playshards.pipeline.lerobot.loader import make_loader as make_loader
else:
    __all__, __getattr__, __dir__ = lazy_exports(__name__, {"loader": ["LeRobotLoader", "make_loader"]})
