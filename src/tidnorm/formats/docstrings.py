"""The built-in data: the standard library's docstrings, with their case and punctuation to restore."""

import re
import sysconfig
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from tidnorm._core.errors import InputError
from tidnorm.formats.examples import Dataset, Tagged
from tidnorm.formats.splits import split_examples

_MARKS = {",": "comma", ".": "period", ":": "colon", ";": "semicolon", "?": "question"}
_CASES = {"lower": str.lower, "Title": str.capitalize, "UPPER": str.upper}


def _tag(case: str, mark: str) -> str:
    """Every word that needs a change is a span of its own."""
    return f"B-{case}+{_MARKS[mark]}" if mark else "O" if case == "lower" else f"B-{case}"


_RESTORATIONS = {
    _tag(case, mark): (change, mark) for case, change in _CASES.items() for mark in ("", *_MARKS)
}
TAGS = frozenset(_RESTORATIONS)

# Parsing the modules would take ten times as long, and a stray string among the docstrings does no harm.
_DOCSTRING = re.compile(r'"""(.*?)"""', re.DOTALL)
_SENTENCE_END = re.compile(r"(?<=[a-z)][.?]) (?=[A-Z])")
_PROSE = re.compile(r"[A-Z][\w ,;:'\"`()./*-]*[.?]")
_WORD = re.compile(r"(\w+(?:['./-]\w+)*)['\"`)*(]*([,.:;?]?)")
# Installed packages, and tests, which many builds of Python leave out.
_SKIPPED = {"site-packages", "dist-packages", "test", "tests", "idle_test", "lib2to3", "pydoc_data"}
_WORDS_PER_SENTENCE = range(4, 61)
_FEWEST_SENTENCES = 1000


def docstring_dataset() -> Dataset:
    """Built from the running interpreter's sources, so it differs a little between versions of Python."""
    root = Path(sysconfig.get_path("stdlib"))
    sentences = dict.fromkeys(sentence for path in _modules(root) for sentence in _sentences(path))
    examples = [example for example in map(tagged, sentences) if len(example.words) in _WORDS_PER_SENTENCE]
    if len(examples) < _FEWEST_SENTENCES:
        raise InputError(f"{root} lacks the sources that the built-in data is made from. Pass a DATA path.")
    note = "The task is to restore case and punctuation in the docstrings of Python's standard library."
    return replace(split_examples("docstrings", "tag", examples), notes=[note])


def tagged(sentence: str) -> Tagged:
    """The sentence in lower case without punctuation, and the tags that bring both back."""
    words, tags = [], []
    for word, mark in _WORD.findall(sentence):
        case = "UPPER" if word.isupper() and len(word) > 1 else "Title" if word[0].isupper() else "lower"
        words.append(word.lower())
        tags.append(_tag(case, mark))
    return Tagged(words, tags)


def restored(word: str, tag: str) -> str:
    change_case, mark = _RESTORATIONS[tag]
    return change_case(word) + mark


def _modules(folder: Path) -> Iterator[Path]:
    for path in sorted(folder.iterdir()) if folder.is_dir() else ():
        if path.suffix == ".py":
            yield path
        elif path.name not in _SKIPPED and (path / "__init__.py").exists():
            yield from _modules(path)


def _sentences(module: Path) -> Iterator[str]:
    for docstring in _DOCSTRING.findall(module.read_text(encoding="utf-8", errors="replace")):
        for paragraph in re.split(r"\n\s*\n", docstring):
            yield from filter(_PROSE.fullmatch, _SENTENCE_END.split(" ".join(paragraph.split())))
