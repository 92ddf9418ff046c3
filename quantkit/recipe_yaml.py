"""Reading the YAML of a recipe file."""

from collections.abc import Iterator
from io import BytesIO
from itertools import chain, islice
from typing import Any

import yaml

from quantkit.data.textfile import encoding_of
from quantkit.errors import QuantkitError
from quantkit.phrases import first_line

_MOST_DEEP = 20
_MOST_VALUES = 100_000
_MOST_DIGITS = 100


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        """PyYAML would quietly keep the last of two equal keys."""
        names = set()
        for key, _ in node.value:
            if not isinstance(key, yaml.ScalarNode):
                continue
            if key.value in names:
                problem = f"the key {key.value!r} appears twice"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
            names.add(key.value)
        return super().construct_mapping(node, deep)


def _children(node: yaml.Node) -> Iterator[yaml.Node]:
    if isinstance(node, yaml.MappingNode):
        yield from chain.from_iterable(node.value)
    elif isinstance(node, yaml.SequenceNode):
        yield from node.value


def _too_large(origin: str) -> QuantkitError:
    return QuantkitError(
        f"{origin} nests over {_MOST_DEEP} deep, or has over {_MOST_VALUES:,} values once its "
        "aliases are written out. No recipe needs that. Check that it is the right file."
    )


def _check_size(root: yaml.Node, origin: str) -> None:
    """A few lines of aliases can stand for billions of values, or for one that holds itself."""
    level, room = [root], _MOST_VALUES
    for _ in range(_MOST_DEEP):
        for node in level:
            long = isinstance(node, yaml.ScalarNode) and len(node.value) > _MOST_DIGITS
            if long and (node.tag.endswith((":int", ":float")) or node.value.isdecimal()):
                raise QuantkitError(
                    f"{origin}, line {node.start_mark.line + 1}: A number has over "
                    f"{_MOST_DIGITS} digits. Mend it."
                )
        level = list(islice(chain.from_iterable(map(_children, level)), room + 1))
        if (room := room - len(level)) < 0:
            break
    if level:
        raise _too_large(origin)


def parse_yaml(content: bytes, origin: str) -> tuple[Any, yaml.Node | None]:
    """The value, and its tree of nodes, which know their lines."""
    try:
        text = content.decode(encoding_of(BytesIO(content), origin))
        text = text.replace("\N{NO-BREAK SPACE}", " ")  # as pasted from a web page
        if root := yaml.compose(text, _Loader):
            _check_size(root, origin)
        return yaml.load(text, _Loader), root
    except RecursionError:
        raise _too_large(origin) from None
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        fix = "Indent with spaces, and quote patterns that begin with *."
        raise QuantkitError(f"{origin}{line}: This is not YAML: {error.problem}. {fix}") from None
    except (yaml.YAMLError, ValueError) as error:
        reason = first_line(error)
        raise QuantkitError(f"{origin} is not YAML: {reason}. Save it as UTF-8 text.") from None
