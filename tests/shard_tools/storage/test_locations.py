"""Paths and URLs are taken as given, and shown without secrets."""

import pytest

from playshards import ShardError, convert, verify
from playshards.shard_tools.storage.locations import join, shown, without_credentials


def test_a_file_url_with_two_colons_is_the_path_given(small, tmp_path):
    convert(small, f"file://{tmp_path}/a::b")
    assert not (tmp_path / "a").exists()
    assert verify(tmp_path / "a::b", small) == []


@pytest.mark.slow
def test_two_colons_do_not_cut_a_path_short(source, tmp_path):
    convert(source, f"file://{tmp_path}/a::b")
    assert (tmp_path / "a::b/manifest.json").exists()
    assert not (tmp_path / "a").exists()
    with pytest.raises(ShardError, match="'::'"):
        convert(source, "memory://colons/a::b")


@pytest.mark.parametrize(
    ("folder", "joined", "safe"),
    [
        ("https://host/a/?sig=x/y", "https://host/a/b?sig=x/y", "https://host/a/b"),
        ("ftp://me:p@ss@host:21/a", "ftp://me:p@ss@host:21/a/b", "ftp://host:21/a/b"),
        ("s3://key:se/cret@c/a", "s3://key:se/cret@c/a/b", "s3://c/a/b"),
        ("http://[::1]:80/a", "http://[::1]:80/a/b", "http://[::1]:80/a/b"),
        ("hf://datasets/lab/a@v2", "hf://datasets/lab/a@v2/b", "hf://datasets/lab/a@v2/b"),
        ("zip://a::s3://key:secret@c/d.zip", "zip://a/b::s3://key:secret@c/d.zip", "zip://a/b::s3://c/d.zip"),
        ("file:///x/a::b?c", "file:///x/a::b?c/b", "file:///x/a::b?c/b"),
    ],
)
def test_urls_are_extended_and_shown(folder, joined, safe):
    assert join(folder, "b") == joined
    assert shown(joined) == safe


def test_another_librarys_message_loses_its_secrets():
    text = "GET /a?sig=token1 went to 'https://cdn/a?key=token2' as hunter2"
    cleaned = without_credentials(text, "https://me:hunter2@host/a?sig=token1")
    assert cleaned == "GET /a?*** went to 'https://cdn/a' as ***"
