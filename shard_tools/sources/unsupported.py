"""Calling a file that no format reads by its name."""

_UNPACK = "Unpack it first"
_MINARI = "Save the dataset with data_format='hdf5'"
_KINDS = {
    b"7z\xbc\xaf\x27\x1c": ("a 7z archive", _UNPACK),
    b"Rar!\x1a\x07": ("a RAR archive", _UNPACK),
    b"\x28\xb5\x2f\xfd": ("a Zstandard file", _UNPACK),
    b"\x04\x22\x4d\x18": ("an LZ4 file", _UNPACK),
    b"version https://git-lfs": ("a Git LFS pointer", "Fetch its data with `git lfs pull`"),
    b"\x93NUMPY": ("a single npy array", "Save each episode's arrays together, with `np.savez`"),
    b"PAR1": ("a Parquet file", f"For LeRobot, give the folder that holds meta/. For Minari: {_MINARI}"),
    b"ARROW1": ("an Arrow file, as in Minari's Arrow storage", _MINARI),
    b"SQLite format 3": ("an SQLite database, such as a ROS 2 bag", "Write its frames with `ShardWriter`"),
    b"#ROSBAG": ("a ROS bag", "Write its frames with `ShardWriter`"),
    b"\x89MCAP": ("an MCAP recording", "Write its frames with `ShardWriter`"),
    **{
        bytes([0x80, protocol]): (
            "a pickle",
            "Loading one can run code, so write its frames with `ShardWriter`",
        )
        for protocol in range(2, 6)
    },
}


def unsupported_kind(head: bytes) -> str:
    """What a file that starts like this is and what to do about it, or "" if that is not known."""
    known = (
        f"{kind}, which is not supported. {fix}."
        for magic, (kind, fix) in _KINDS.items()
        if head.startswith(magic)
    )
    return next(known, "")
