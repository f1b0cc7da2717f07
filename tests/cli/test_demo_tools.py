import os
import random
import shutil
import subprocess

import pytest

from warmloop import ToolError
from warmloop.demo import folder as folders
from warmloop.demo.folder import Folder
from warmloop.demo.reader import MAX_LISTED, MAX_MATCHES, PAGE_LINES, Reader


def fill(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return Reader(Folder(root))


def names(reader):
    return sorted(line.rpartition(" (")[0] for line in reader.list_files().splitlines())


@pytest.fixture
def guarded(tmp_path):
    secrets = [".env", ".hidden/a.txt", "a.log", "build/a.txt", "sub/local.txt", "../outside/a.txt"]
    files = dict.fromkeys(secrets, "secret") | {
        "open.txt": "open",
        "local.txt": "open",
        "sub/keep.log": "open",
    }
    files |= {
        ".gitignore": "\ufeff*.log\r\n!\r\n[z-a]\r\nbuild/\r\n",
        "sub/.gitignore": "/local.txt\n!keep.log",
    }
    (root := tmp_path / "root").mkdir()
    reader = fill(root, files)
    (root / "link.txt").symlink_to(tmp_path / "outside/a.txt")
    (root / "linked").symlink_to(tmp_path / "outside")
    (root / "inner.txt").symlink_to(root / ".env")
    os.mkfifo(root / "pipe")
    return reader


def test_hidden_ignored_and_linked_files_are_neither_listed_nor_searched(guarded):
    assert names(guarded) == ["local.txt", "open.txt", "sub/keep.log"]
    assert guarded.search("secret") == "[No line matches.]"
    assert guarded.read_file("./sub/keep.log") == "1: open"


def test_no_path_reaches_them(guarded, tmp_path):
    paths = [".env", ".hidden/a.txt", "a.log", "build/a.txt", "sub/local.txt", "link.txt", "linked/a.txt"]
    paths += ["inner.txt", "pipe", "../outside/a.txt", "sub/../.env", str(tmp_path / "outside/a.txt"), "a\0"]
    for path in paths:
        for use in (guarded.read_file, guarded.list_files, lambda path: guarded.search("secret", path)):
            with pytest.raises(ToolError, match="There is no"):
                use(path)


def test_the_repositorys_rules_hold_in_a_subfolder_unless_they_ignore_all_of_it(tmp_path):
    files = {".git/info/exclude": "mine", ".gitignore": "*.key\nout/", "out/in/a.key": ""}
    fill(tmp_path, files | dict.fromkeys(["src/a.key", "src/mine", "src/a.py"], ""))
    assert names(Reader(Folder(tmp_path / "src"))) == ["a.py"]
    assert names(Reader(Folder(tmp_path / "out/in"))) == ["a.key"]


@pytest.mark.skipif(not shutil.which("git"), reason="git is the reference")
@pytest.mark.parametrize("seed", range(20))
def test_what_is_ignored_is_what_git_ignores(tmp_path, seed):
    pick = random.Random(seed)
    patterns = ["a", "/a", "a/", "*.x", "b/*", "**/c.x", "a/**", "*", "*/", "b/d", "a/**/", "b ", "d"]
    patterns += [f"!{pattern}" for pattern in patterns]
    dirs = ["", "a/", "b/", "a/b/", "b/a/"]
    files = {folder + name: "" for folder in dirs for name in ("c.x", "d")}
    reader = fill(tmp_path, files | {f"{d}.gitignore": "\n".join(pick.sample(patterns, 3)) for d in dirs[:3]})
    subprocess.run(["git", "init", "-q"], cwd=tmp_path, check=True)
    listing = ["git", "ls-files", "--others", "--exclude-per-directory=.gitignore"]
    kept = subprocess.check_output(listing, cwd=tmp_path, text=True).split()
    assert set(names(reader)) - {""} == {name for name in kept if ".gitignore" not in name}


def test_odd_files_are_read_as_far_as_they_are_text(tmp_path):
    reader = fill(tmp_path, {"binary": b"word\0", "latin": b"caf\xe9 word", "huge": "word " * 1_000_000})
    with pytest.raises(ToolError, match="cannot be read as text"):
        reader.read_file("binary")
    assert reader.read_file("latin") == "1: caf\ufffd word"
    assert len(page := reader.read_file("huge")) < 1_000 and page.endswith("out of reach.]")
    assert [line.partition(":")[0] for line in reader.search("WORD").splitlines()[:-1]] == ["huge", "latin"]


def test_a_search_is_plain_text_and_a_file_comes_in_pages(tmp_path):
    reader = fill(tmp_path, {"a": "a" * 100 + "\r\n(a+)+$\r\n" + "line\n" * PAGE_LINES})
    assert reader.search("(a+)+$") == "a:2: (a+)+$"
    assert reader.read_file("a").endswith(f"goes on at line {PAGE_LINES + 1}.]")
    assert reader.read_file("a", PAGE_LINES + 2) == f"{PAGE_LINES + 2}: line"


def test_a_huge_tree_is_cut_and_says_so(tmp_path, monkeypatch):
    monkeypatch.setattr(folders, "MAX_ENTRIES", 300)
    reader = fill(tmp_path, {"top": "word"} | {f"{n % 5}/{n}": "word" for n in range(600)})
    listing = reader.list_files().splitlines()
    assert listing[0].startswith("top ") and listing[-1] == f"[{MAX_LISTED} of at least 295 files are shown.]"
    assert reader.search("word").splitlines()[MAX_MATCHES:] == ["[There may be more.]"]
