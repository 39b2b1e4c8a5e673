"""Reading YAML: as people save it, with the line of every key; and as the zoo saves it, without running its tags."""

import codecs
import re
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from sb3_recurrent.checks import NUMBER_TEXT, read_number
from sb3_recurrent.pickles.limits import check_nesting

_MERGE_TAG = "tag:yaml.org,2002:merge"


class Section(dict):
    """A YAML mapping."""

    lines: dict[Any, int]


class _Loader(yaml.SafeLoader):
    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        """Raise an error if a key is given twice, where PyYAML would let the last win.

        This runs before `<<` is merged, whose keys may be overridden.
        """
        node = super().compose_mapping_node(anchor)
        seen: dict[str, int] = {}
        for key, _ in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise yaml.MarkedYAMLError(problem="a key must be a plain name", problem_mark=key.start_mark)
            if key.value in seen and key.tag != _MERGE_TAG:
                problem = f"`{key.value}` was already given on line {seen[key.value]}; remove one of them"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
            seen[key.value] = key.start_mark.line + 1
        return node


def _section(loader: _Loader, node: yaml.MappingNode) -> Section:
    section = Section(loader.construct_mapping(node, deep=True))
    section.lines = {key.value: key.start_mark.line + 1 for key, _ in node.value}
    return section


def _number(loader: _Loader, node: yaml.ScalarNode) -> float:
    """Read a number as people mean it. To YAML 1.1, `3e-4` and `1e5` are text, and `064` is octal."""
    if not NUMBER_TEXT.fullmatch(node.value):
        return loader.construct_yaml_int(node)  # Such as `0x10`.
    return read_number(node.value)


_Loader.add_implicit_resolver("!number", re.compile(rf"^{NUMBER_TEXT.pattern}$"), list("-+.0123456789"))
_Loader.add_constructor("!number", _number)
_Loader.add_constructor("tag:yaml.org,2002:int", _number)
_Loader.add_constructor("tag:yaml.org,2002:map", _section)


def read_yaml(path: Path) -> Any:
    text = _decode(path.read_bytes())
    lines = text.split("\n")
    try:
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        number = min(error.problem_mark.line + 1 if error.problem_mark else 1, len(lines))
        problem = f"{error.problem}"
        if "\t" in lines[number - 1] and "'\\t'" in problem:
            problem = "YAML does not allow a tab here; use spaces"
        elif error.context and error.context_mark:
            problem += f" ({error.context} on line {error.context_mark.line + 1})"
        raise ValueError(f"{path}, line {number}: {problem}.") from None
    except (yaml.YAMLError, ValueError) as error:
        raise ValueError(f"{path} cannot be read as YAML: {error}") from None


def _decode(data: bytes) -> str:
    """Decode UTF-8, or what Windows writes: UTF-16 with a byte-order mark, or its Western code page."""
    try:
        text = data.decode("utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")
    except UnicodeDecodeError:
        text = data.decode("cp1252", errors="replace")
    text = re.sub(r"\r\n?", "\n", text).replace("\xa0", " ")  # Text copied from a web page has no-break spaces.
    # Tabs that end a line or come before a comment mean nothing, but PyYAML refuses them.
    return re.sub(r"[ \t]+(?=#|$)", lambda gap: " " * len(gap[0]), text, flags=re.MULTILINE)


class Tagged(NamedTuple):
    """A Python object as a run's YAML describes it, such as `!!python/name:torch.nn.ReLU`. Nothing is imported or built."""

    kind: str
    """`name`, `object`, `object/apply`, ..."""
    path: str
    content: Any

    @property
    def tag(self) -> str:
        return f"python/{self.kind}:{self.path}".rstrip(":")

    def __repr__(self) -> str:
        return f"{self.path}({self.content!r})" if self.content else self.path


class _SavedLoader(yaml.SafeLoader):
    pass


def _tagged(loader: _SavedLoader, suffix: str, node: yaml.Node) -> Any:
    content: Any
    if isinstance(node, yaml.MappingNode):
        content = loader.construct_mapping(node, deep=True)
    else:
        content = loader.construct_sequence(node, deep=True) if isinstance(node, yaml.SequenceNode) else node.value
    if suffix == "object/apply:collections.OrderedDict":
        return dict(*content)
    kind, _, path = suffix.partition(":")
    return tuple(content) if kind == "tuple" else Tagged(kind, path, content)


def _represent_tagged(dumper: yaml.Dumper, tagged: Tagged) -> yaml.Node:
    represent: Any = {dict: dumper.represent_mapping, list: dumper.represent_sequence, str: dumper.represent_scalar}
    return represent[type(tagged.content)](f"tag:yaml.org,2002:{tagged.tag}", tagged.content)


_SavedLoader.add_multi_constructor("tag:yaml.org,2002:python/", _tagged)
yaml.add_representer(Tagged, _represent_tagged)  # So that it is written back as it was, and compares with the real object.


def read_saved_yaml(path: Path) -> Any:
    """Read a file that `yaml.dump` wrote, with a `Tagged` for each Python object."""
    values = yaml.load(path.read_bytes(), _SavedLoader)
    check_nesting(path.name, values)  # A few lines of aliases can stand for billions of values.
    return values
