"""Simulator wrappers, a PyBullet play table, rollouts, and CALVIN's long-horizon benchmark."""

import lazy_loader

_load, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

_FROM_THE_EXTRA = {"cloudpickle", "cv2", "gym", "gymnasium", "pybullet", "pybullet_data"}


def __getattr__(name: str) -> object:
    try:
        return _load(name)
    except ModuleNotFoundError as error:
        if error.name not in _FROM_THE_EXTRA:
            raise
        raise ModuleNotFoundError(
            f"playshards.envs.{name} needs {error.name}, which comes with the 'envs' extra: "
            "run pip install '.[envs]' in the playshards checkout",
            name=error.name,
        ) from error
