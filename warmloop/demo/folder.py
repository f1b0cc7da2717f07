"""A read-only view of a folder, without its hidden files, ignored files and symbolic links."""

import contextlib
import itertools
import os
import re
from collections import deque
from collections.abc import Iterator
from pathlib import Path, PurePath

from pathspec.patterns.gitignore.spec import GitIgnoreSpecPattern

from warmloop.errors import ConfigError
from warmloop.tools import ToolError

MAX_ENTRIES = 5_000
MAX_FILE_BYTES = 1_000_000

# In pathspec a folder's pattern also matches all below it, so `!docs` would reveal an ignored `docs/key.pem`.
# With this mark at the end of both pattern and path, a pattern matches that path alone, as in git.
_END = "\0"

Rules = tuple[tuple[Path, list[GitIgnoreSpecPattern]], ...]
"""Each ignore file's folder and patterns, outermost first."""


class Folder:
    def __init__(self, root: Path) -> None:
        if not root.is_dir():
            raise ConfigError(f"There is no folder {root}")
        self.root = root.resolve()

    def name(self, path: Path) -> str:
        return path.relative_to(self.root).as_posix()

    def files(self, under: str = "") -> tuple[list[Path], bool]:
        """The shallowest first, and whether that is all of them."""
        top, rules = self._find(under)
        if not top.is_dir():
            return [top], True
        files, waiting, room = [], deque([(top, rules)]), MAX_ENTRIES
        while waiting and room:
            folder, rules = waiting.popleft()
            entries, rules = _entries(folder, room), _with_own(rules, folder)
            room -= len(entries)
            for entry in _visible(entries, rules):
                if entry.is_dir():
                    waiting.append((Path(entry), rules))
                else:
                    files.append(Path(entry))
        return files, room > 0

    def read(self, name: str) -> str:
        """A file's text, up to `MAX_FILE_BYTES`."""
        path, _ = self._find(name)
        if path.is_dir():
            raise ToolError(f"{name!r} is a folder")
        if (text := text_of(path)) is None:
            raise ToolError(f"{name!r} cannot be read as text")
        return text

    def _find(self, name: str) -> tuple[Path, Rules]:
        """Each part is looked for among what a listing shows, so no other spelling reaches more."""
        path, rules = self.root, _outer_rules(self.root)
        for part in PurePath(name).parts:
            rules = _with_own(rules, path)
            named = [entry for entry in _entries(path, MAX_ENTRIES) if entry.name == part]
            if not any(_visible(named, rules)):
                raise ToolError(f"There is no {name!r} here. Use a path as list_files gives it")
            path /= part
        return path, rules


def text_of(path: Path) -> str | None:
    """`None` for a binary file, or one that cannot be opened."""
    with contextlib.suppress(OSError), path.open("rb") as file:
        data = file.read(MAX_FILE_BYTES)
        return None if b"\0" in data else data.decode("utf-8-sig", errors="replace")
    return None


def _entries(folder: Path, limit: int) -> list[os.DirEntry[str]]:
    with contextlib.suppress(OSError), os.scandir(folder) as scan:
        return sorted(itertools.islice(scan, limit), key=lambda entry: entry.name)
    return []


def _visible(entries: list[os.DirEntry[str]], rules: Rules) -> Iterator[os.DirEntry[str]]:
    for entry in entries:
        # A link may lead outside, and reading a pipe or a device may never end.
        plain = not entry.is_symlink() and (entry.is_dir() or entry.is_file())
        shown = entry.name.isprintable() and not entry.name.startswith(".")
        if plain and shown and not _ignored(Path(entry), entry.is_dir(), rules):
            yield entry


def _ignored(path: Path, is_dir: bool, rules: Rules) -> bool:
    for base, patterns in reversed(rules):
        name = path.relative_to(base).as_posix() + _END + "/" * is_dir
        for pattern in reversed(patterns):
            if pattern.match_file(name):
                return bool(pattern.include)
    return False


def _with_own(rules: Rules, folder: Path) -> Rules:
    files = (folder / ".git/info/exclude", folder / ".gitignore")
    # Unlike `Path.is_file`, this takes a folder that may not be entered for one with no such file.
    texts = (text_of(file) or "" for file in files if os.path.isfile(file))  # noqa: PTH113
    patterns = [pattern for text in texts for line in text.splitlines() if (pattern := _pattern(line))]
    return (*rules, (folder, patterns)) if patterns else rules


def _pattern(line: str) -> GitIgnoreSpecPattern | None:
    line = line if line.endswith("\\ ") else line.rstrip(" ")
    body = line.removesuffix("/")
    if body in ("", "!") or body.startswith("#"):
        return None
    # Git passes over a malformed pattern too.
    with contextlib.suppress(ValueError, re.error):
        return GitIgnoreSpecPattern(body + "/*" * body.endswith("/**") + _END + line[len(body) :])
    return None


def _outer_rules(root: Path) -> Rules:
    """Those of the repository around the folder, unless they ignore the very folder that was asked for."""
    rules: Rules = ()
    top = next((folder for folder in (root, *root.parents) if (folder / ".git").exists()), root)
    for folder in reversed(root.parents):
        if folder.is_relative_to(top):
            rules = _with_own(rules, folder)
            if _ignored(folder / root.relative_to(folder).parts[0], True, rules):
                return ()
    return rules
