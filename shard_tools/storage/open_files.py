"""One budget of open files for the whole process, however many datasets it reads.

Each reader has its own `OpenFiles`, so finding a file that is open is one dictionary lookup. Only opening
a file touches what is shared: a queue in order of opening, whose oldest files are let go. Each step is a
single operation on a deque or a dict, so there is no lock for a fork or a Ctrl-C to leave held.
"""

import errno
import io
import resource
import weakref
from collections import deque
from contextlib import suppress
from pathlib import Path
from typing import ClassVar

_FEWEST = 4


class OpenFile(io.FileIO):
    """Stays open until the last thread reading from it lets go."""

    __del__ = io.FileIO.close  # a finalizer written in Python could swallow a Ctrl-C


class OpenFiles(dict[str, OpenFile]):
    """The files of one folder by name, opened on demand. Hold a file for as long as you use its number."""

    _opened: ClassVar[deque[tuple["weakref.ref[OpenFiles]", str]]] = deque()
    _most: ClassVar[int] = 768  # leaves the program numbers below 1024, which `select` needs

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def __missing__(self, name: str) -> OpenFile:
        limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        most = self._most
        if limit != resource.RLIM_INFINITY:
            most = min(most, limit // 4)
        self._keep(most - 1)
        try:
            file = OpenFile(self._folder / name)
        except OSError as error:
            if error.errno not in (errno.EMFILE, errno.ENFILE):
                raise
            # The rest of the program needs more than we left it, so we take less from now on.
            OpenFiles._most = max(_FEWEST, min(self._most, len(self._opened) // 2))
            self._keep(0)
            file = OpenFile(self._folder / name)
        self[name] = file
        self._opened.append((weakref.ref(self), name))
        return file

    def _keep(self, count: int) -> None:
        with suppress(IndexError):  # another thread took the last one
            while len(self._opened) > count:
                owner, name = self._opened.popleft()
                if files := owner():
                    files.pop(name, None)
