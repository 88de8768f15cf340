"""Reads, writes and describes the model's structs, by the kind and the description on each field."""

import re
from collections.abc import Iterator
from functools import cached_property
from typing import Any, NamedTuple

from msgspec import NODEFAULT, Struct
from msgspec.structs import asdict, fields

from stallwatch.policy.kinds import Kind, Schema
from stallwatch.policy.nodes import Node, PolicyError, nearest, quoted


class Setting(NamedTuple):
    kind: Kind
    description: str
    default: Any


class Section(Kind):
    def __init__(self, struct: type[Struct], sparse: bool = False) -> None:
        self._struct = struct
        self._sparse = sparse  # written without the keys that have their default

    @cached_property
    def settings(self) -> dict[str, Setting]:
        found = {}
        for field in fields(self._struct):
            kind, description = field.type.__metadata__
            default = field.default if field.default_factory is NODEFAULT else field.default_factory()
            found[field.name] = Setting(kind, description, default)
        return found

    def dotted(self) -> Iterator[tuple[str, Setting]]:
        for name, setting in self.settings.items():
            yield name, setting
            if isinstance(setting.kind, Section):
                yield from ((f"{name}.{inner}", member) for inner, member in setting.kind.dotted())

    def read(self, node: Node, key: str, base: Struct | None = None, root: "Section | None" = None) -> Any:
        """What the node leaves out is taken from `base`, or else has its default."""
        values = {} if base is None else asdict(base)
        prefix = f"{key}." if key else ""
        given = node.mapping(key, f"{next(iter(self.settings))}: ...")
        # The version first: a newer file's keys are not typos.
        for name, item in sorted(given.items(), key=lambda entry: entry[0] != "version"):
            if name not in self.settings:
                shown = prefix + (name if re.fullmatch(r"[\w.-]{1,60}", name) else quoted(name))
                advice = self._advice(name, prefix, root or self)
                raise PolicyError(f"unknown key; {advice}", item.source, item.key_line, shown)
            kind = self.settings[name].kind
            if isinstance(kind, Section):
                values[name] = kind.read(item, prefix + name, values.get(name), root or self)
            else:
                values[name] = kind.read(item, prefix + name)
        for name, setting in self.settings.items():
            if setting.default is NODEFAULT and name not in values:
                raise node.error(key, f"needs the key `{name}`")
        return self._struct(**values)

    def _advice(self, name: str, prefix: str, root: "Section") -> str:
        everywhere = [path for path, _ in root.dotted()]
        if "." in name and name in everywhere:
            return "in a file, write `{2}:` indented under `{0}:`".format(*name.rpartition("."))
        if inner := [path for path, _ in self.dotted() if path.endswith(f".{name}")]:
            return f"did you mean {' or '.join(prefix + path for path in inner)}?"
        if elsewhere := [path for path in everywhere if path.rpartition(".")[2] == name]:
            return f"did you mean {' or '.join(elsewhere)}? Check the indentation"
        # `stall_after` is nearer to stall.after than to stall.
        if close := nearest(name, (path for path, _ in self.dotted())):
            return f"did you mean {prefix}{close}?"
        return f"the keys here are {', '.join(self.settings)}"

    def write(self, value: Struct) -> dict[str, Any]:
        return {
            name: setting.kind.write(getattr(value, name))
            for name, setting in self.settings.items()
            if not self._sparse or getattr(value, name) != setting.default
        }

    def schema(self) -> Schema:
        properties = {}
        for name, (kind, description, default) in self.settings.items():
            properties[name] = {"description": description} | kind.schema()
            if default is not NODEFAULT and not isinstance(kind, Section) and not (self._sparse and not default):
                properties[name]["default"] = kind.write(default)
        required = [name for name, setting in self.settings.items() if setting.default is NODEFAULT]
        shape: Schema = {"type": "object", "required": required} if required else {"type": ["object", "null"]}
        return shape | {"properties": properties, "additionalProperties": False}


class RuleSection(Section):
    """A key that the rule's action would ignore is a mistake."""

    _USED_BY = (("env", ("restart", "rollback", "run")), ("command", ("run",)), ("timeout", ("run",)))

    def read(self, node: Node, key: str, base: Struct | None = None, root: Section | None = None) -> Any:
        rule = super().read(node, key, base, root)
        given = node.mapping(key, "do: stop")
        for name, actions in self._USED_BY:
            if name in given and given[name].content and rule.do not in actions:
                problem = f"`do: {rule.do}` does not use {name}; it goes with {', '.join(actions)}"
                raise PolicyError(problem, node.source, given[name].key_line, f"{key}.{name}")
        if rule.do == "run" and not rule.command:
            raise node.error(key, "`do: run` needs a command")
        return rule
