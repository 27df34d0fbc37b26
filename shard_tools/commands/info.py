"""`info`: what a split holds."""

import json
import math
from collections import Counter
from typing import Any

import click

from playshards.shard_tools import ranges
from playshards.shard_tools.conversion.report import left_out_lines
from playshards.shard_tools.errors import counted, listed
from playshards.shard_tools.format.field_roles import choice_lines, obs_space_of
from playshards.shard_tools.format.split import Split, split_locations
from playshards.shard_tools.sizes import describe_size


@click.command("info")
@click.argument("dest")
@click.option("--json", "as_json", is_flag=True, help="Print an object, or one for each split.")
def info_command(dest: str, as_json: bool) -> None:
    """Show frames, episodes, fields and their sizes, scenes, annotation sets and tasks."""
    locations = split_locations(dest)
    found = [_describe(Split(location)) for location in locations]
    content = found[0] if locations == [dest] else {info["split"]: info for info in found}
    click.echo(json.dumps(content, indent=1) if as_json else "\n\n".join(map(_as_text, found)))


def _describe(split: Split) -> dict[str, Any]:
    manifest = split.manifest
    fields = {
        name: {
            "dtype": field.dtype.name,
            "shape": list(field.shape),
            "codec": field.describe_codec(),
            "lossy": field.lossy,
            "bytes": int(split.reader(name).index.total_bytes),
        }
        for name, field in split.fields.items()
    }
    annotations = {}
    for name, entry in manifest.annotations.items():
        found = split.annotations(name) if entry.sentences else None
        annotations[name] = {
            "count": len(found.texts) if found else 0,
            "embedding_size": found.embeddings.shape[-1] if found else 0,
            "tasks": dict(sorted(Counter(found.tasks if found else []).items())),
            "rollout_goals": len(split.goals(name)),
        }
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
        "fields": fields,
        "obs_space": obs_space_of(manifest, warn=False),
        "chosen": choice_lines(manifest),
        "scenes": manifest.scenes,
        "annotations": annotations,
        "statistics": {
            name: {kind: [x if math.isfinite(x) else None for x in values] for kind, values in found.items()}
            for name, found in split.statistics.items()
        },  # JSON has no NaN
        "episode_values": list(split.episode_values),
        "metadata": json.loads(json.dumps(split.metadata), parse_constant=lambda _: None),
        "left_out": manifest.left_out,
    }


def _as_text(info: dict[str, Any]) -> str:
    kind = f"{info['split']}, {info['profile']} profile" + ", language only" * info["language_only"]
    counts = [counted(info[f"{thing}s"], thing) for thing in ("frame", "episode", "shard")]
    lines = [f"{info['location']} ({kind})", f"  {', '.join(counts)}, {describe_size(info['bytes'])}"]
    width = max(map(len, info["fields"]))
    for name, field in info["fields"].items():
        shape = "x".join(map(str, field["shape"])) or "scalar"
        total = describe_size(field["bytes"])
        each = describe_size(field["bytes"] / info["frames"])
        sizes = f"{total:>9}  {each:>9} per frame"
        lines.append(f"  {name:<{width}}  {field['dtype']:<8} {shape:<12} {sizes}  {field['codec']}")
    if lossy := [name for name, field in info["fields"].items() if field["lossy"]]:
        lines.append(f"  lossy, so not the source's values: {listed(lossy)}")
    lines += [f"  {line}" for line in info["chosen"]]
    if rate := info["metadata"].get("fps"):
        lines.append(f"  {rate} frames a second")
    if info["episode_values"]:
        lines.append(f"  values per episode: {listed(info['episode_values'])}")
    lines += [f"  scene {name}: frames {first}-{last}" for name, (first, last) in info["scenes"].items()]
    for name, found in info["annotations"].items():
        lines.append(
            f"  {name}: {counted(found['count'], 'annotation')}, embeddings of {found['embedding_size']}, "
            f"{found['rollout_goals']} rollout goals"
        )
        if tasks := [f"{task} ({count})" for task, count in found["tasks"].items() if task]:
            lines.append(f"    tasks: {listed(tasks)}")
    return "\n".join([*lines, *(f"  {line}" for line in left_out_lines(info["left_out"]))])
