"""The emulated model of the demo. It lists, searches for the question's words, reads, and quotes."""

import re
from collections import Counter
from itertools import islice

from warmloop.testing import Call, Prompt, Say

MAX_WORDS, MAX_READS, MAX_QUOTES = 3, 3, 2

_COMMON = frozenset(
    "about and any are can does file files folder for from has have here how its project that the there "  # noqa: SIM905
    "this was what when where which who why with you".split()
)
_LISTED = re.compile(r"^(.+) \(\d+ bytes\)$", re.MULTILINE)
_MATCHED = re.compile(r"^(.+?):(\d+): ", re.MULTILINE)
_NUMBERED = re.compile(r"^(\d+): (.*\w.*)$", re.MULTILINE)

Done = list[tuple[Call, str]]
"""This turn's tool calls, each with its result."""


def script(prompt: Prompt) -> Say:
    if not (prompt.tools_allowed and {"list_files", "search", "read_file"} <= set(prompt.tools)):
        return Say(f"This is warmloop's emulator, not a model. It was asked: {prompt.last_user[:200]}")
    done, words = _done(prompt), _keywords(prompt.last_user)
    if not done:
        return Say(calls=[Call("list_files")])
    if len(done) == 1:
        return Say(calls=[Call("search", {"text": word}) for word in words])
    listed = _LISTED.findall(done[0][1])
    found = [match for call, result in done if call.name == "search" for match in _MATCHED.findall(result)]
    pages = [result for call, result in done if call.name == "read_file"]
    chosen = _choose(listed, found)
    if len(pages) < len(chosen):
        path = chosen[len(pages)]
        first = min((int(line) for name, line in found if name == path), default=1)
        # From the top if the match is on the first page, as a file's opening says what it is.
        return Say(calls=[Call("read_file", {"path": path, "first_line": 1 if first < 100 else first - 10})])
    return Say(_answer(words, listed, found, dict(zip(chosen, pages, strict=False))))


def _done(prompt: Prompt) -> Done:
    start = max(index for index, message in enumerate(prompt.messages) if message.role == "user")
    turn = prompt.messages[start:]
    calls = [call for message in turn for call in message.calls]
    return list(zip(calls, (message.text for message in turn if message.role == "tool"), strict=False))


def _keywords(question: str) -> list[str]:
    words = dict.fromkeys(word for word in re.findall(r"\w{3,40}", question.lower()) if word not in _COMMON)
    return sorted(words, key=len, reverse=True)[:MAX_WORDS] or ["readme"]


def _choose(listed: list[str], found: list[tuple[str, str]]) -> list[str]:
    """The README, the files with the most matches, and then whatever was listed first."""
    readme = [path for path in listed if _is_readme(path)][:1]
    matching = [path for path, _ in Counter(path for path, _ in found).most_common()]
    return list(dict.fromkeys([*readme, *(matching or listed)]))[:MAX_READS]


def _answer(words: list[str], listed: list[str], found: list[tuple[str, str]], pages: dict[str, str]) -> str:
    if not listed:
        return "The folder has no files that I may read."
    wanted = " or ".join(f'"{word}"' for word in words)
    lines = [f"The closest lines for {wanted}:" if found else f"No line holds {wanted}. The files begin:"]
    for path, page in pages.items():
        numbered = _NUMBERED.findall(page)
        numbered.sort(key=lambda line: -sum(word in line[1].lower() for word in words))
        best = [line for line in numbered[:MAX_QUOTES] if any(word in line[1].lower() for word in words)]
        lines += [f"  {path}:{number}: {text.strip()}" for number, text in best or numbered[:1]]
    readme = next((path for path in pages if _is_readme(path)), "")
    prose = (line for line in _NUMBERED.findall(pages.get(readme, "")) if line[1][0].isalpha())
    opening = [f"{readme}:{number} says: {text}" for number, text in islice(prose, 1)]
    return "\n".join([*opening, *lines])


def _is_readme(path: str) -> bool:
    return path.lower().startswith("readme")
