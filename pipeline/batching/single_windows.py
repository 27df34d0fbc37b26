"""Taking a batch apart into single windows, which any collation can put together again."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch.utils.data._utils.collate import default_collate, default_collate_fn_map

_SCALARS = ("idx", "window_size", "is_repeat", "use_for_aux_lang_loss")


class _WithoutScene(dict[str, Any]):
    """A window of a split that names no scenes. In a batch beside windows that have one, its scene is ""."""

    def __missing__(self, key: str) -> str:
        if key != "scene":
            raise KeyError(key)
        return ""

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


def with_scenes_alike(windows: Sequence[Mapping[str, Any]]) -> list[Mapping[str, Any]]:
    """If any window has a scene, all have."""
    scene = {"scene": ""} if any("scene" in window for window in windows) else {}
    return [{**scene, **window} for window in windows]


# Default collation goes by the first window's keys. This table is torch's documented way to extend it.
default_collate_fn_map[_WithoutScene] = lambda windows, **_: default_collate(with_scenes_alike(windows))


def separated(batch: Mapping[str, Any]) -> list[dict[str, Any]]:
    """A batch's windows, as views. One value per window becomes a Python scalar, as CALVIN's `idx` is."""
    count = len(batch["idx"])

    def column(value: Any, scalars: bool) -> Sequence[Any]:
        if isinstance(value, dict):
            columns = {name: column(item, False) for name, item in value.items()}
            return [{name: values[number] for name, values in columns.items()} for number in range(count)]
        if isinstance(value, list):
            return value
        return value.tolist() if scalars else value.unbind()

    columns = [column(value, name in _SCALARS) for name, value in batch.items()]
    kind = dict if "scene" in batch else _WithoutScene
    return [kind(zip(batch, values)) for values in zip(*columns)]
