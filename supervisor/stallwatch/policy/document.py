"""Turns a YAML file, however it was saved, into nodes. Imported only when there is YAML to read."""

import codecs
import re
from collections.abc import Iterator

import yaml
from msgspec.structs import replace

from stallwatch.policy.nodes import Content, Node, PolicyError, quoted

LARGEST_FILE = 128 * 1024
_MOST_VALUES = 20_000
_DEEPEST = 20
_NULLS = ("", "~", "null", "Null", "NULL")
_HINTS = {
    "escape": "in double quotes a backslash is special, so put a regular expression in single quotes",
    "mapping values are not allowed": "check the indentation, and put a value that contains ': ' in single quotes",
    "expected ',' or": "close each bracket, and put a value that contains [, ], {, }, ? or a comma in single quotes",
    "could not find expected ':'": "a key needs a colon and then a space",
    "alphabetic or numeric": "put a value that begins with * or & in single quotes",
    "cannot start any token": "put the value in single quotes",
    "expected <block end>": "check the indentation, and put a value that begins with [ or { in single quotes",
}


def read_file(path: str, source: str) -> Node:
    try:
        with open(path, "rb") as file:
            data = file.read(LARGEST_FILE + 1)
    except OSError as error:
        raise PolicyError(f"cannot read the policy file: {error.strerror}", source) from None
    return read_bytes(data, source)


def read_bytes(data: bytes, source: str) -> Node:
    if len(data) > LARGEST_FILE:
        raise PolicyError(f"is larger than the limit of {LARGEST_FILE // 1024} KiB for a policy", source)
    text = re.sub(r"\r+\n?", "\n", data.decode(_encoding(data), errors="replace")).strip("\ufeff\x1a")
    # Text copied from a web page may bring its code fence, and be indented with no-break spaces.
    text = re.sub(r"\A```\w*(?=\n)|(?<=\n)```\n?\Z", "", text)
    text = re.sub(r"(?m)^[ \xa0-]*(?:\w+:\xa0+)?", lambda match: match[0].replace("\xa0", " "), text)
    try:
        return parse(text, source)
    except PolicyError as error:
        if "'\\t'" not in error.problem:
            raise
        return _parse_with_tabs(text, source, error.line)


def _encoding(data: bytes) -> str:
    if data.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    if 0 in data[:2]:
        return "utf-16-be" if data[0] == 0 else "utf-16-le"
    return "utf-8"


def _parse_with_tabs(text: str, source: str, line: int | None) -> Node:
    """YAML forbids tabs, but most files that have them mean the same at every usual tab width."""
    readings, errors = [], []
    for width in (4, 2, 8):
        try:
            readings.append(parse("\n".join(_untabbed(row, width) for row in text.split("\n")), source))
        except PolicyError as error:
            errors.append(error)
    if not readings:
        first = errors[0]
        raise PolicyError(f"{first.problem} (the file has tabs; use spaces)", source, first.line, first.key)
    if any(reading.plain() != readings[0].plain() for reading in readings):
        raise PolicyError("the meaning depends on the width of a tab; indent with spaces", source, line)
    return readings[0]


def _untabbed(row: str, width: int) -> str:
    row = re.sub(r"""^[ \t-]*(?:["']?\w+["']?:[ \t]+)?""", lambda match: match[0].expandtabs(width), row.rstrip())
    value, mark, comment = row.partition("\t#")
    return f"{value.rstrip()} #{comment}" if mark else row


def parse(text: str, source: str, numbered: bool = True) -> Node:
    try:
        return _Builder(yaml.parse(text, yaml.BaseLoader), source, numbered).document()
    except yaml.MarkedYAMLError as error:
        # PyYAML's own message quotes the line, which may hold a secret.
        problem = error.problem or "bad syntax"
        unclosed = "stream" in problem or "expected ':'" in problem
        mark = (error.context_mark if unclosed else None) or error.problem_mark
        said = f"{problem} {error.context}" if "end of stream" in problem else problem
        hints = [hint for sign, hint in _HINTS.items() if sign in problem]
        line = mark.line + 1 if mark and numbered else None
        raise PolicyError("; ".join([f"not valid YAML: {said}", *hints[:1]]), source, line) from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1 if numbered else None
        raise PolicyError(f"not a text file: it has the character {text[error.position]!r}", source, line) from None
    except (ValueError, OverflowError):
        raise PolicyError("not valid YAML: an escape in double quotes names no character", source) from None


class _Builder:
    def __init__(self, events: Iterator[yaml.Event], source: str, numbered: bool) -> None:
        self._events, self._source, self._numbered = events, source, numbered
        self._anchors: dict[str, tuple[Node, int]] = {}
        self._values = 0  # with aliases counted at their full size

    def document(self) -> Node:
        found = Node(None, self._source)
        for event in self._events:
            if isinstance(event, yaml.NodeEvent) and (node := self._node(event, "", 0)).content is not None:
                if found.content is not None:
                    raise node.error("", "a second YAML document begins here; a policy is one document")
                found = node
        return found

    def _node(self, event: yaml.Event, key: str, depth: int) -> Node:
        line = event.start_mark.line + 1 if self._numbered and event.start_mark else None
        here = Node(None, self._source, line)
        anchor, before = getattr(event, "anchor", None), self._values
        if depth > _DEEPEST:
            raise here.error("", f"is nested deeper than the limit of {_DEEPEST} levels")
        if isinstance(event, yaml.AliasEvent):
            if anchor not in self._anchors:
                raise here.error(key, f"no anchor &{anchor} comes before; put a value that begins with * in quotes")
            node, size = self._anchors[anchor]
            self._count(size, here)
            return node
        self._count(1, here)
        node = replace(here, content=self._content(event, here, key, depth))
        if anchor:
            self._anchors[anchor] = node, self._values - before
        return node

    def _count(self, values: int, here: Node) -> None:
        self._values += values
        if self._values > _MOST_VALUES:
            raise here.error("", f"has more than the limit of {_MOST_VALUES} values, with its aliases expanded")

    def _content(self, event: yaml.Event, here: Node, key: str, depth: int) -> Content:
        tag = getattr(event, "tag", None)
        if tag and not re.fullmatch(r"tag:yaml\.org,2002:(str|int|float|bool|seq|map)", tag):
            raise here.error(key, f"the YAML tag {quoted(tag)} is not supported; quote a value that begins with !")
        if isinstance(event, yaml.ScalarEvent):
            if "\ufffd" in event.value:
                raise here.error(key, "is not valid UTF-8; save the file as UTF-8")
            if not event.style and event.value.startswith(tuple("“”‘’„")):
                raise here.error(key, "is in curly quotes; use ' or \"")
            return None if not event.style and not tag and event.value in _NULLS else str(event.value)
        if isinstance(event, yaml.SequenceStartEvent):
            return [self._node(item, f"{key}[{index}]", depth + 1) for index, item in enumerate(self._members())]
        return self._mapping(key, depth + 1)

    def _members(self) -> Iterator[yaml.Event]:
        while not isinstance(event := next(self._events), yaml.CollectionEndEvent):
            yield event

    def _mapping(self, key: str, depth: int) -> dict[str, Node]:
        own: dict[str, Node] = {}
        for event in self._members():
            label = self._node(event, key, depth)
            name = label.text(key, "a key")
            shown = name if name.isidentifier() else quoted(name)
            path = f"{key}.{shown}" if key else shown
            if name in own:
                first = f", first on line {own[name].key_line}" if self._numbered else ""
                raise label.error(path, f"is given twice{first}")
            own[name] = replace(self._node(next(self._events), path, depth), key_line=label.line)
        if merged := own.pop("<<", None):
            for other in merged.content if isinstance(merged.content, list) else [merged]:
                own = other.mapping(key, "<<: *anchor") | own
        return own
