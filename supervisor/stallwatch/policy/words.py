"""The settings that are a command or its arguments."""

import re
import shlex
from abc import abstractmethod

from stallwatch.policy.kinds import Kind, Schema
from stallwatch.policy.nodes import Node, quoted


class Words(Kind):
    """Arguments: a list, or one line that is split as a shell would split it."""

    def read(self, node: Node, key: str) -> tuple[str, ...]:
        if isinstance(node.content, list):
            words = tuple(self._word(item, f"{key}[{index}]") for index, item in enumerate(node.content))
        else:
            words = () if node.content is None else self._split(node, key)
        if words and (problem := self._problem(words)):
            raise node.error(key, problem)
        return words

    @abstractmethod
    def _problem(self, words: tuple[str, ...]) -> str | None: ...

    def _word(self, node: Node, key: str) -> str:
        # To YAML, an unquoted {checkpoint} is a mapping with one key and no value.
        if isinstance(node.content, dict) and [item.content for item in node.content.values()] == [None]:
            return f"{{{next(iter(node.content))}}}"
        return node.text(key, "an argument")

    def _split(self, node: Node, key: str) -> tuple[str, ...]:
        line = self._word(node, key)
        try:
            words = tuple(shlex.split(line))
        except ValueError as error:
            raise node.error(key, f"cannot be split into arguments: {str(error).lower()}") from None
        unquoted = re.sub(r"""\\.|'[^']*'|"(?:\\.|[^"\\])*\"""", "", line)
        if operator := re.search(r"&&|[|;<>`]|\$[({A-Z]", re.sub(r"\$\{\w+[.:][^}]*\}", "", unquoted)):
            raise node.error(key, f"{operator[0]!r} needs a shell, and none is used; quote it, or run [sh, -c, '...']")
        return words

    def write(self, value: tuple[str, ...]) -> list[str]:
        return list(value)

    def schema(self) -> Schema:
        return {"type": ["array", "string", "null"], "items": {"type": ["string", "number", "boolean"]}}


class ResumeArguments(Words):
    def _problem(self, words: tuple[str, ...]) -> str | None:
        for word in words:
            if re.match(r"--?[\w.-]+\s", word):
                return f"{quoted(word)} would be one argument; make the flag and its value two items"
            spoiled = re.search(r"\$\{checkpoint\}|\{\{\s*checkpoint\s*\}\}", word)
            rest = word.replace("{checkpoint}", "")
            if bad := spoiled or re.search(r"(?<!\$)\{[\w -]*(?:\}|$)|(?<![\w.{])checkpoint\}", rest):
                return f"unknown placeholder {quoted(bad[0])}; the only one is {{checkpoint}}"
        return None


class CheckCommand(Words):
    def _problem(self, words: tuple[str, ...]) -> str | None:
        if not any("{checkpoint}" in word for word in words):
            return "must contain the placeholder {checkpoint}, which stands for the path to check"
        return None


class RuleCommand(Words):
    def _problem(self, words: tuple[str, ...]) -> str | None:
        if not words[0]:
            return "begins with an empty word, where the program belongs"
        if found := re.search(r"(?<!\$)\{(checkpoint|cause|step|state_dir|incident)\}", " ".join(words)):
            variables = "STALLWATCH_CAUSE, STALLWATCH_STEP, STALLWATCH_STATE_DIR and STALLWATCH_INCIDENT"
            return f"the placeholder {found[0]} is not filled here; the command's environment has {variables}"
        return None
