"""`--config FILE.yaml`, which holds flags as vLLM's file does.

A value means what it would on the command line. YAML's own types would turn the key 0123456 into 42798 and the name
1.10 into 1.1, so the file is only composed into nodes, and each flag reads its own text.
"""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import yaml

from moonlet.common.errors import LoadError
from moonlet.common.text import decoded
from moonlet.config.flag import Flag, FlagValues, set_path
from moonlet.config.flag_values import json_or_text
from moonlet.entrypoints.cli.spelling import find_flag

_YAML_TAG = "tag:yaml.org,2002:"
_SWITCH_WORDS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


def read_config_file(path: str, flags: Mapping[str, Flag]) -> FlagValues:
    """The key `models` has no flag. Its value is a list with the values of each model."""
    try:
        return _read_mapping(_root(path), flags, path)
    except OSError as error:
        raise LoadError(f"--config cannot read {path}: {error.strerror}.") from None
    except yaml.MarkedYAMLError as error:
        # PyYAML's whole message quotes the line, which may hold a key.
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        hint = "Look for a tab, a no-break space, or a value that needs quotes."
        raise LoadError(f"Line {line} of {path} is not valid YAML. {hint}") from None
    except (yaml.YAMLError, RecursionError):
        raise LoadError(f"--config cannot read {path}: it is not valid YAML.") from None


def read_model_object(fields: Mapping[str, Any], flags: Mapping[str, Flag]) -> FlagValues:
    """Reads one model's flags from parsed JSON, which is YAML too."""
    try:
        return _read_model(yaml.compose(json.dumps(fields, ensure_ascii=False), yaml.SafeLoader), flags, path=None)
    except yaml.YAMLError:
        raise LoadError("A model's flags cannot hold control characters.") from None


class _LineError(LoadError):
    """An error that already names its line."""


def _read_mapping(mapping: yaml.MappingNode, flags: Mapping[str, Flag], path: str | None) -> FlagValues:
    """As on the command line, a key that is given twice has its last value, and dotted paths are applied last."""
    values: FlagValues = {}
    for key, node in sorted(_entries(mapping), key=lambda entry: "." in entry[0].value):
        try:
            if key.value != "models":
                _read_entry(key.value, node, flags, values)
            elif isinstance(node, yaml.SequenceNode) and node.value:
                values["models"] = [_read_model(item, flags, path) for item in node.value]
            else:
                raise LoadError("models must be a list with at least one model.")
        except LoadError as error:
            if path is None or isinstance(error, _LineError):
                raise
            raise _LineError(f"Line {key.start_mark.line + 1} of {path}: {error}") from None
    return values


def _read_model(node: yaml.Node | None, flags: Mapping[str, Flag], path: str | None) -> FlagValues:
    if isinstance(node, yaml.ScalarNode):
        return {"model": _text(flags["--model"], node)}
    values = _read_mapping(node, flags, path) if isinstance(node, yaml.MappingNode) else {}
    if "model" not in values or "models" in values:
        raise LoadError("each of the models must be a name, or flags that include `model: NAME`.")
    return values


def _root(path: str) -> yaml.MappingNode:
    text = decoded(Path(path).expanduser().read_bytes())
    if text is None:
        raise LoadError(f"--config cannot read {path}: it is not text.")
    root = yaml.compose(text, yaml.SafeLoader)
    if root is None or _is_null(root):
        return yaml.MappingNode(_YAML_TAG + "map", [])
    if not isinstance(root, yaml.MappingNode):
        raise LoadError(f"--config needs YAML that maps flags to values, as in `port: 8000`, and {path} does not.")
    return root


def _entries(mapping: yaml.MappingNode) -> Iterator[tuple[yaml.ScalarNode, yaml.Node]]:
    yaml.constructor.SafeConstructor().flatten_mapping(mapping)  # applies merge keys, as in `<<: *defaults`
    for key, node in mapping.value:
        if not isinstance(key, yaml.ScalarNode):
            raise LoadError(f"--config needs a name as the key on line {key.start_mark.line + 1}.")
        yield key, node


def _read_entry(key: str, node: yaml.Node, flags: Mapping[str, Flag], values: FlagValues) -> None:
    flag, negated, path = find_flag("--" + key.lstrip("-"), flags)
    if flag.field == "config":
        raise LoadError("a --config file cannot name another.")
    if path:
        set_path(values, [flag.field, *path], _json(flag, node))
    elif not flag.read:
        values[flag.field] = _switch(flag, node) != negated
    elif flag.many:
        items = node.value if isinstance(node, yaml.SequenceNode) else [node]
        if not items:
            raise LoadError(f"{flag.name} has an empty list. Give it a value, or remove the line.")
        values[flag.field] = [flag.parse(_text(flag, item)) for item in items]
    elif flag.takes_json and not isinstance(node, yaml.ScalarNode):
        values[flag.field] = flag.parse(json.dumps(_json(flag, node)))
    else:
        values[flag.field] = flag.parse(_text(flag, node))


def _switch(flag: Flag, node: yaml.Node) -> bool:
    word = _text(flag, node).lower()
    if word not in _SWITCH_WORDS:
        raise LoadError(f"{flag.name} is a switch, so it must be true or false.")
    return _SWITCH_WORDS[word]


def _text(flag: Flag, node: yaml.Node) -> str:
    if not isinstance(node, yaml.ScalarNode):
        raise LoadError(f"{flag.name} takes plain text here. Quote a value that starts with a bracket or a brace.")
    if _is_null(node) or not node.tag.startswith(_YAML_TAG):
        raise LoadError(
            f"{flag.name} has no value. Give it one, or remove the line. "
            "A value needs quotes if it is null or ~, or if it starts with #, & or !."
        )
    return node.value


def _json(flag: Flag, node: yaml.Node) -> object:
    """Inside a JSON flag, quoted text is a string. Other text is read as it is after a dotted path."""
    if isinstance(node, yaml.MappingNode):
        return {key.value: _json(flag, value) for key, value in _entries(node)}
    if isinstance(node, yaml.SequenceNode):
        return [_json(flag, item) for item in node.value]
    if _is_null(node) and node.value:
        return None
    text = _text(flag, node)
    if isinstance(node, yaml.ScalarNode) and node.style:
        return text
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    if text.lower() in _SWITCH_WORDS:
        # As text, "no" would count as true in a template.
        raise LoadError(f"{text} is ambiguous inside {flag.name}. Write true or false, or quote it.")
    return json_or_text(text)


def _is_null(node: yaml.Node) -> bool:
    return node.tag == _YAML_TAG + "null"
