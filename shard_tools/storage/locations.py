"""Paths and URLs as users give them: telling them apart, extending them, and showing them safely."""

import os
import re
from pathlib import Path

Location = str | os.PathLike[str]

_URL = r"(?:\w+::)*[A-Za-z][\w+.-]*://"
# A user and password. The second form is for a password with a slash in it, which a port is not.
_LOGIN = re.compile(r"://([^/:@\[]*:(?!\d*[/?])[^@]*@(?:[^/?]*@)?|[^/?]*@)")


def is_url(location: Location) -> bool:
    return isinstance(location, str) and re.match(_URL, location) is not None


def is_web(location: Location) -> bool:
    return isinstance(location, str) and location.startswith(("http://", "https://"))


def local_path(location: Location) -> Path | None:
    """The absolute path that a path or a `file://` URL names, or None for any other URL."""
    if is_url(location):
        scheme, _, location = str(location).partition("://")
        if scheme not in ("file", "local"):
            return None
    return absolute_path(location)


def absolute_path(location: Location) -> Path:
    return Path(os.path.abspath(Path(location).expanduser()))  # noqa: PTH100 (links stay as they are)


def join(location: Location, name: str) -> Location:
    """The location of an entry in a folder. The query of a signed URL stays at the end."""
    if not is_url(location):
        return Path(location) / name
    if local_path(location):
        return f"{str(location).rstrip('/')}/{name}"
    folder, rest = split_folder(str(location))
    return f"{folder}/{name}{rest}"


def split_folder(url: str) -> tuple[str, str]:
    """A URL's folder, and what follows it: a web URL's query, or the archive in `zip://folder::archive`."""
    ending = r"[?#]" if is_web(url) else r"(?<=[^:])::(?=/|\w+://)"
    scheme_end = url.index("://")
    end = len(url)
    if found := re.search(ending, url[scheme_end:]):
        end = scheme_end + found.start()
    return re.sub(r"(?<![:/])/+$", "", url[:end]), url[end:]


def shown(location: Location) -> str:
    """A location for messages, logs and reprs: a URL loses its user, its password and its query."""
    if not is_url(location) or local_path(location):
        return str(location)
    return _LOGIN.sub("://", str(location)).partition("?")[0]


def without_credentials(text: str, location: Location = "") -> str:
    """Another library's message, with its URLs made fit to show and the secrets of `location` removed."""
    text = re.sub(_URL + r"[^\s'\"<>]*", lambda url: shown(url[0]), text)
    if is_url(location):
        logins = [login[:-1].split(":", 1)[-1] for login in _LOGIN.findall(str(location))]
        query = str(location).partition("?")[2]
        values = [pair.split("=", 1)[-1] for pair in query.split("&")]
        for secret in (query, *logins, *values):
            if len(secret) > 3:  # a shorter one is no secret, and occurs in ordinary words
                text = text.replace(secret, "***")
    return text
