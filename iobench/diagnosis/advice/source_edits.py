"""Edits of a Python file that leave its encoding, line ends, comments and layout as they are."""

# ruff: noqa: TID251 (these are the user's scripts, and not their data)
import ast
import difflib
import io
import itertools
import re
import textwrap
import tokenize
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TypeVar

Placed = ast.expr | ast.stmt | ast.keyword
T = TypeVar("T")
_LINE_END = re.compile(r"\r\n|\r|\n")
# What may stand between an argument's last node and its comma.
_AFTER_ARGUMENT = re.compile(r"(?:(?:\s|\\|#[^\r\n]*+)*+\))*(?P<comma>(?:\s|\\|#[^\r\n]*+)*+,)?")


class CannotEdit(Exception):
    """The source is not the user's own, or not what was profiled."""


def only(found: Sequence[T]) -> T:
    if len(found) != 1:
        raise CannotEdit(f"{len(found)} places fit")
    return found[0]


def argument(call: ast.Call, key: str, positions: Sequence[str] = ()) -> ast.expr | None:
    for name, value in zip(positions, call.args):
        if isinstance(value, ast.Starred):
            break
        if name == key:
            return value
    return next((keyword.value for keyword in call.keywords if keyword.arg == key), None)


def unpacked(call: ast.Call) -> list[ast.expr]:
    """Return the mappings that are passed with `**`."""
    return [keyword.value for keyword in call.keywords if keyword.arg is None]


class Source:
    """Each edit parses the file anew, so a node holds only until the next. A shallow copy is a snapshot."""

    def __init__(self, file: str) -> None:
        self.path = Path(file).resolve()
        if self.path.suffix == ".ipynb" or {"site-packages", "dist-packages"} & set(self.path.parts):
            raise CannotEdit(f"{file} is not the user's own script")
        try:
            self._original = self.path.read_bytes()
            self._encoding = tokenize.detect_encoding(io.BytesIO(self._original).readline)[0]
            self._parse(self._original.decode(self._encoding))
        except (OSError, SyntaxError, UnicodeError) as error:
            raise CannotEdit(f"{file} cannot be read") from error
        line_end = _LINE_END.search(self.text)
        self._newline = line_end.group() if line_end else "\n"
        self._moves: tuple[tuple[int, int, int], ...] = ()
        self._first_edit = len(self.text)
        self.imports: tuple[str, ...] = ()
        self.helpers: tuple[str, ...] = ()
        """What the edits need. Both go after the file's own imports."""

    def _parse(self, text: str) -> None:
        try:
            with warnings.catch_warnings(action="ignore"):
                compile(text, self.path, "exec", dont_inherit=True)
                self.tree = ast.parse(text)
        except (SyntaxError, ValueError) as error:
            raise CannotEdit(f"{self.path} would not compile") from error
        self.text = text
        self._starts = [0, *(match.end() for match in _LINE_END.finditer(text)), len(text)]

    def span(self, node: Placed) -> tuple[int, int]:
        def offset(line: int, utf8_column: int) -> int:
            start = self._starts[line - 1]
            return start + len(self.text[start : self._starts[line]].encode()[:utf8_column].decode())

        return offset(node.lineno, node.col_offset), offset(node.end_lineno or 0, node.end_col_offset or 0)

    def segment(self, node: Placed) -> str:
        return self.text[slice(*self.span(node))]

    def nodes(self, kind: type[T]) -> Iterator[T]:
        return (node for node in ast.walk(self.tree) if isinstance(node, kind))

    def line_now(self, line: int) -> int:
        for first, last, added in self._moves:
            line = line + added if line > last else min(line, first)
        return line

    def calls_at(self, original_line: int) -> list[ast.Call]:
        line = self.line_now(original_line)
        return [call for call in self.nodes(ast.Call) if call.lineno <= line <= (call.end_lineno or 0)]

    def imported(self, node: ast.expr) -> str:
        """Return the dotted name that the file's imports give to this, if they give it one."""
        if isinstance(node, ast.Attribute):
            owner = self.imported(node.value)
            return f"{owner}.{node.attr}" if owner else ""
        names: dict[str, str] = {}
        for alias in (alias for plain in self.nodes(ast.Import) for alias in plain.names):
            package = alias.name.partition(".")[0]
            names[alias.asname or package] = alias.name if alias.asname else package
        for each in self.nodes(ast.ImportFrom):
            module = "." * each.level + (each.module or "")
            names |= {alias.asname or alias.name: f"{module}.{alias.name}" for alias in each.names}
        return names.get(node.id, "") if isinstance(node, ast.Name) else ""

    def bindings(self, node: ast.expr) -> list[ast.AST]:
        """Return what sets a variable or an attribute: values, parameters, definitions and other targets."""
        name = ast.unparse(node)
        around = [
            function
            for function in self.nodes(ast.FunctionDef)
            if function.lineno <= node.lineno <= (function.end_lineno or 0) and isinstance(node, ast.Name)
        ]
        for scope in [*reversed(around), self.tree]:
            found: list[ast.AST] = []
            values: dict[ast.AST, ast.AST] = {}
            pending = list(ast.iter_child_nodes(scope))
            while pending:
                each = pending.pop()
                is_scope = isinstance(each, ast.FunctionDef | ast.ClassDef | ast.Lambda)
                if not is_scope or isinstance(node, ast.Attribute):
                    pending.extend(ast.iter_child_nodes(each))
                match each:
                    case ast.Assign(targets=targets, value=value):
                        values |= dict.fromkeys(targets, value)
                    case ast.AnnAssign(target=target, value=ast.expr() as value):
                        values[target] = value
                    case ast.Name(ctx=ast.Store()) | ast.Attribute(ctx=ast.Store()):
                        if ast.unparse(each) == name:
                            found.append(values.get(each, each))
                    case ast.arg(arg=bound) | ast.FunctionDef(name=bound) | ast.ClassDef(name=bound):
                        if name in (bound, f"self.{bound}") and (name == bound or is_scope):
                            found.append(each)
            if found:
                return found
        return []

    def origin(self, node: ast.expr) -> ast.AST:
        """Follow variables that are set once to their value, parameter or definition."""
        current: ast.AST = node
        for _ in range(4):  # variables may be set from each other
            if not isinstance(current, ast.Name | ast.Attribute) or len(found := self.bindings(current)) != 1:
                break
            current = found[0]
        return current

    def replace(self, *edits: tuple[int, int, str]) -> None:
        text = self.text
        for start, end, new in sorted(edits, reverse=True):
            first, last = (len(_LINE_END.findall(text, 0, offset)) + 1 for offset in (start, end))
            self._moves += ((first, last, len(_LINE_END.findall(new)) - (last - first)),)
            self._first_edit = min(self._first_edit, start)
            text = text[:start] + _LINE_END.sub(self._newline, new) + text[end:]
        self._parse(text)

    def wrap(self, node: ast.expr, before: str, after: str = ")") -> None:
        start, end = self.span(node)
        self.replace((start, start, before), (end, end, after))

    def _has(self, code: str) -> bool:
        lines = "\n" + _LINE_END.sub("\n", self.text)
        return code in (*self.imports, *self.helpers) or f"\n{code}\n" in lines

    def add_import(self, code: str) -> None:
        if not self._has(code):
            self.imports += (code,)

    def add_helper(self, code: str) -> None:
        if self._has(code):
            return
        (definition,) = ast.parse(code).body
        assert isinstance(definition, ast.FunctionDef | ast.ClassDef)
        if self.bindings(ast.Name(id=definition.name, lineno=0)):
            raise CannotEdit("the file has a helper's name in use")
        self.helpers += (code,)

    def set_arguments(
        self, call: ast.Call, values: Mapping[str, str | None], positions: Sequence[str] = ()
    ) -> None:
        """Set arguments, over any that `**` passes. None takes one out."""
        merged: dict[str, str | None] = {}
        for key, value in values.items():
            old = argument(call, key, positions)
            if old is None and unpacked(call):
                merged[key] = value
            elif old is None and value is not None:
                self._append(call, f"{key}={value}")
            elif old is not None and value is not None:
                self.replace((*self.span(old), value))
            elif old is not None:
                self._remove(call, only([keyword for keyword in call.keywords if keyword.arg == key]))
            call = self._again(call)
        if merged:
            self._merge(unpacked(call), merged)

    def _again(self, call: ast.Call) -> ast.Call:
        return only([each for each in self.nodes(ast.Call) if self.span(each.func) == self.span(call.func)])

    def _merge(self, mappings: list[ast.expr], values: Mapping[str, str | None]) -> None:
        items = "".join(f', "{key}": {value}' for key, value in values.items() if value is not None)
        last = mappings[-1]
        if len(mappings) == 1 and isinstance(last, ast.Dict) and last.keys and None not in values.values():
            is_plain = all(key is None or isinstance(key, ast.Constant) for key in last.keys)
            is_new = not any(isinstance(key, ast.Constant) and key.value in values for key in last.keys)
            end = self.span(last.values[-1])[1]
            if is_plain and is_new and self.text[end] == "}":
                self.replace((end, end, items))
                return
        edits = []
        for mapping in mappings:
            is_last = mapping is mappings[-1]
            dropped = [key for key, value in values.items() if value is None or not is_last]
            text = self.segment(mapping)
            if not isinstance(mapping, ast.Name | ast.Attribute | ast.Subscript | ast.Call | ast.Dict):
                text = f"({text})"
            if dropped:
                text = f"{{k: v for k, v in {text}.items() if k not in {dropped}}}"
            edits.append((*self.span(mapping), f"{{**{text}{items}}}" if is_last and items else text))
        self.replace(*edits)

    def _argument_end(self, call: ast.Call, node: Placed) -> tuple[int, bool]:
        """Return where an argument ends, with its parentheses and comma, and whether it has a comma."""
        match = _AFTER_ARGUMENT.match(self.text, self.span(node)[1], self.span(call)[1] - 1)
        assert match is not None
        return match.end(), match["comma"] is not None

    def _append(self, call: ast.Call, code: str) -> None:
        arguments: list[Placed] = [*call.args, *call.keywords]
        closing = self.span(call)[1] - 1
        if not arguments:
            self.replace((closing, closing, code))
            return
        last = max(arguments, key=self.span)
        end, has_comma = self._argument_end(call, last)
        indent = self.text[self._starts[last.lineno - 1] : self.span(last)[0]]
        line_end = _LINE_END.search(self.text, end, closing)
        added = f"{code}," if has_comma else code
        comma = "" if has_comma else ","
        if indent.strip():
            self.replace((end, end, f"{comma} {added}"))
        else:  # one argument on each line, which keeps its comment
            stop = line_end.start() if line_end else end
            self.replace((end, stop, f"{comma}{self.text[end:stop]}\n{indent}{added}"))

    def _remove(self, call: ast.Call, keyword: ast.keyword) -> None:
        start = self.span(keyword)[0]
        end, has_comma = self._argument_end(call, keyword)
        head, tail = self.text[:start], self.text[end:]
        if has_comma and _LINE_END.match(tail.lstrip(" \t")):
            start = len(head.rstrip())
        elif has_comma:
            end += len(tail) - len(tail.lstrip(" \t"))
        elif head.rstrip(" \t").endswith(","):
            start = len(head.rstrip(" \t")) - 1
        self.replace((start, end, ""))

    def changed_since(self, earlier: "Source") -> str:
        """Return the statements that differ, or of a long or compound one the lines that do."""
        old, new = (_LINE_END.split(source.text) for source in (earlier, self))
        shown: set[int] = set()
        for tag, _, _, first, last in difflib.SequenceMatcher(None, old, new, autojunk=False).get_opcodes():
            if tag == "equal":
                continue
            shown.update(range(first, last))
            for node in self.nodes(ast.stmt):
                lines = range(node.lineno - 1, node.end_lineno or 0)
                if first in lines and not hasattr(node, "body") and (len(lines) <= 4 or tag == "delete"):
                    shown.update(lines)
        return textwrap.dedent("\n".join(new[line] for line in sorted(shown)))

    def _with_needs(self) -> str:
        if not self.imports and not self.helpers:
            return self.text
        body = self.tree.body
        first = min(node.lineno for node in [body[0], *getattr(body[0], "decorator_list", [])])
        place = self._starts[first - 1]
        for node, following in itertools.pairwise(body):
            is_docstring = node is body[0] and ast.get_docstring(self.tree) is not None
            line = node.end_lineno or 0
            is_free = following.lineno > line and self._starts[line] <= self._first_edit
            if is_free and (is_docstring or isinstance(node, ast.Import | ast.ImportFrom)):
                place = self._starts[line]
        head, tail = self.text[:place], self.text[place:]
        added = "".join(f"{code}\n" for code in self.imports)
        if self.helpers:
            blank_lines = len(_LINE_END.findall(tail, 0, len(tail) - len(tail.lstrip())))
            added += "".join(f"\n\n{code}\n" for code in self.helpers) + "\n" * max(0, 2 - blank_lines)
        return head + added.replace("\n", self._newline) + tail

    def diff(self, root: str) -> str:
        """Return nothing for a file outside `root`. Bytes that are not UTF-8 come as surrogate escapes."""
        folder = Path(root).resolve()
        if not self.path.is_relative_to(folder):
            return ""
        name = self.path.relative_to(folder).as_posix()
        old, new = (
            [line.decode(errors="surrogateescape") for line in io.BytesIO(content)]
            for content in (self._original, self._with_needs().encode(self._encoding))
        )
        # With no "diff --git" line, git takes the names from the current folder and not the repository's top.
        lines = difflib.unified_diff(old, new, f"a/{name}\t", f"b/{name}\t")
        return "".join(
            line if line.endswith("\n") else f"{line}\n\\ No newline at end of file\n" for line in lines
        )
