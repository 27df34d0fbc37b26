from playshards.pipeline.transforms.actions import standing_still  # noqa: F401  # MOVED
from playshards.pipeline.transforms.base import Transforms, action_keys, extra_key, transform_for  # noqa: F401  # MOVED
from playshards.pipeline.transforms.fitting import bound_transforms  # noqa: F401  # MOVED
