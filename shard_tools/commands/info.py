"""`info`: what a split holds."""

import json
import math
from collections import Counter
from collections.abc import Callable
from pathlib import PurePath
from typing import Any

import click

from playshards.shard_tools import ranges
from playshards.shard_tools.commands.opening import open_splits
from playshards.shard_tools.commands.options import jobs_option
from playshards.shard_tools.conversion.report import left_out_lines
from playshards.shard_tools.errors import counted, listed
from playshards.shard_tools.format.field_roles import choice_lines, obs_space_of
from playshards.shard_tools.format.meaning_summary import meaning_as_json, meaning_lines
from playshards.shard_tools.format.split import Split
from playshards.shard_tools.sizes import describe_size
from playshards.shard_tools.storage.store import Store

# For files that another package knows, such as a mixture's: by lower-case suffix, a function from the path
# to what --json prints and to the text.
FILE_DESCRIBERS: dict[str, Callable[[str], tuple[dict[str, Any], str]]] = {}


@click.command("info")
@click.argument("dest")
@click.option("--json", "as_json", is_flag=True, help="Print an object, or one for each split.")
@jobs_option
def info_command(dest: str, as_json: bool, jobs: int) -> None:
    """Show a dataset's episodes, fields, sizes, meaning, exclusions and sentences.

    DEST may also be a source, which is then converted into the cache, or the file of a mixture.
    """
    if describe_file := FILE_DESCRIBERS.get(PurePath(dest).suffix.lower()):
        content, text = describe_file(dest)
    else:
        content, text = _describe_splits(dest, jobs, with_statistics=as_json)
    click.echo(json.dumps(content, indent=1) if as_json else text)


def _describe_splits(dest: str, jobs: int, with_statistics: bool) -> tuple[dict[str, Any], str]:
    splits = open_splits(dest, jobs)
    found = [_describe(split) for split in splits]
    if with_statistics:  # which may have to read frames
        for info, split in zip(found, splits):
            info["statistics"] = {name: _without_nan(own) for name, own in split.statistics.items()}
    text = "\n\n".join(_as_text(info, split) for info, split in zip(found, splits))
    if splits[0].store.where("") == Store(dest).where(""):
        return found[0], text
    return {info["split"]: info for info in found}, text


def _describe(split: Split) -> dict[str, Any]:
    manifest = split.manifest
    metadata = {key: value for key, value in split.metadata.items() if key != "lerobot"}  # which is long
    return {
        "location": split.store.where("")[:-1],
        "format_version": manifest.version,
        "split": manifest.split,
        "profile": manifest.profile,
        "language_only": manifest.language_only,
        "frames": int(ranges.lengths(split.clips.ranges).sum()),
        "episodes": len(split.episodes),
        "shards": len(manifest.shards),
        "bytes": manifest.stored_bytes,
        "fields": {name: _describe_field(split, name) for name in split.fields},
        "obs_space": obs_space_of(manifest),
        "chosen": choice_lines(manifest),
        "meaning": meaning_as_json(split),
        "exclusions": [row._asdict() for row in split.exclusions],
        "scenes": manifest.scenes,
        "annotations": {name: _describe_set(split, name) for name in manifest.annotations},
        "episode_values": list(split.episode_values),
        "metadata": json.loads(json.dumps(metadata), parse_constant=lambda _: None),
        "left_out": manifest.left_out,
    }


def _describe_field(split: Split, name: str) -> dict[str, Any]:
    field = split.fields[name]
    return {
        "dtype": field.dtype.name,
        "shape": list(field.shape),
        "codec": field.describe_codec(),
        "lossy": field.lossy,
        "bytes": int(split.reader(name).index.total_bytes),
    }


def _describe_set(split: Split, name: str) -> dict[str, Any]:
    info = {"count": 0, "embedding_size": 0, "tasks": {}, "rollout_goals": len(split.goals(name))}
    if name in split.manifest.sentence_sets:
        found = split.annotations(name)
        info["count"] = len(found.texts)
        info["embedding_size"] = found.embeddings.shape[-1]
        info["tasks"] = dict(sorted(Counter(found.tasks).items()))
    return info


def _without_nan(found: dict[str, list[float]]) -> dict[str, list[float | None]]:
    """A field's statistics for JSON, which has no NaN."""
    return {kind: [x if math.isfinite(x) else None for x in values] for kind, values in found.items()}


def _as_text(info: dict[str, Any], split: Split) -> str:
    kind = f"{info['split']}, {info['profile']} profile"
    if info["language_only"]:
        kind += ", language only"
    counts = [counted(info[f"{thing}s"], thing) for thing in ("frame", "episode", "shard")]
    lines = [f"{', '.join(counts)}, {describe_size(info['bytes'])}"]
    lines += _field_lines(info)
    lines += info["chosen"]
    lines += meaning_lines(split)
    if info["episode_values"]:
        lines.append(f"values per episode: {listed(info['episode_values'])}")
    lines += [f"scene {name}: frames {first}-{last}" for name, (first, last) in info["scenes"].items()]
    for name, found in info["annotations"].items():
        lines.append(
            f"{name}: {counted(found['count'], 'annotation')}, embeddings of {found['embedding_size']}, "
            f"{found['rollout_goals']} rollout goals"
        )
        if tasks := [f"{task} ({count})" for task, count in found["tasks"].items() if task]:
            lines.append(f"  tasks: {listed(tasks)}")
    lines += left_out_lines(info["left_out"])
    return "\n  ".join([f"{info['location']} ({kind})", *lines])


def _field_lines(info: dict[str, Any]) -> list[str]:
    width = max(map(len, info["fields"]))
    lines = []
    for name, field in info["fields"].items():
        shape = "x".join(map(str, field["shape"])) or "scalar"
        total = describe_size(field["bytes"])
        each = describe_size(field["bytes"] / info["frames"])
        sizes = f"{total:>9}  {each:>9} per frame"
        lines.append(f"{name:<{width}}  {field['dtype']:<8} {shape:<12} {sizes}  {field['codec']}")
    if lossy := [name for name, field in info["fields"].items() if field["lossy"]]:
        lines.append(f"lossy, so not the source's values: {listed(lossy)}")
    return lines
