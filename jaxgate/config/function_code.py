"""Reads one Python function: a hash of what it does, and the outside names that it uses."""

import ast
import copy
import dis
import linecache
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from types import CodeType, FunctionType

from jaxgate._io.storage import digest

_NO_EFFECT = ("NOP", "EXTENDED_ARG")  # the compiler adds these to suit the layout of the text
_GROWING_METHODS = ("add", "append", "extend", "insert")
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)


@dataclass(frozen=True)
class FunctionCode:
    """What a function's code says.

    Attributes:
      source_hash: of its syntax tree, which is the same on every Python. None if there is no source, or if
        the file has been edited since it was imported.
      bytecode_hash: of the instructions that really run, which differ between versions of Python.
      file_text: the whole file or notebook cell that holds it.
      global_names: the global variables that it reads.
      attribute_names: every name that it may look up on a module or an object.
      imported_modules: the modules that it imports as it runs. Relative names keep their dots.
      changed_variables: the outside variables that it assigns or adds to, which are no constants.
      changed_attributes: likewise the attributes, of any object.
    """

    source_hash: str | None
    bytecode_hash: str
    file_text: str
    global_names: list[str]
    attribute_names: list[str]
    imported_modules: list[str]
    changed_variables: set[str]
    changed_attributes: set[str]


def _with_nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_nested(constant)


def _bytecode_hash(code: CodeType) -> str:
    instructions = [each for each in dis.get_instructions(code) if each.opname not in _NO_EFFECT]
    offsets = [instruction.offset for instruction in instructions]
    steps = []
    for instruction in instructions:
        argument = instruction.argval
        if instruction.opcode in dis.hasjrel:
            argument = bisect_left(offsets, argument)
        elif isinstance(argument, CodeType):
            argument = _bytecode_hash(argument)
        elif isinstance(argument, frozenset):
            argument = sorted(map(repr, argument))
        elif instruction.opname == "KW_NAMES" and instruction.arg is not None:
            argument = code.co_consts[instruction.arg]  # Python 3.11 does not look this one up
        steps.append((instruction.opname, repr(argument)))
    return digest([code.co_varnames, steps])[:16]


@lru_cache(maxsize=32)
def _parse(text: str) -> tuple[list[ast.AST], list[CodeType]]:
    """A file's function definitions, as syntax and as compiled code."""
    try:
        tree = ast.parse(text)
        compiled = compile(tree, "<source>", "exec", dont_inherit=True)
    except (SyntaxError, ValueError):
        return [], []
    return [node for node in ast.walk(tree) if isinstance(node, _FUNCTIONS)], list(_with_nested(compiled))


def _first_line(definition: ast.AST) -> int:
    decorators = getattr(definition, "decorator_list", [])
    return min(node.lineno for node in (definition, *decorators))  # type: ignore[union-attr]


def _without_remarks(definition: ast.AST) -> str:
    """The definition in one standard layout, with no comment, docstring or annotation."""
    definition = copy.deepcopy(definition)
    for node in ast.walk(definition):
        if isinstance(node, ast.FunctionDef | ast.ClassDef) and ast.get_docstring(node) is not None:
            node.body = node.body[1:]
        if isinstance(node, ast.FunctionDef):
            node.returns = None
        if isinstance(node, ast.arg):
            node.annotation = None
        if isinstance(node, ast.AnnAssign):
            node.annotation = ast.Constant(None)
    return ast.unparse(definition)


def _changed_in_place(definition: ast.AST) -> Iterator[ast.expr]:
    """The `x` of each statement like `x.append(...)`, `x[...] = ...` or `x += ...`."""
    for node in ast.walk(definition):
        match node:
            case ast.Expr(ast.Call(ast.Attribute(changed, method))) if method in _GROWING_METHODS:
                pass
            case ast.Subscript(changed, ctx=ast.Store()) | ast.AugAssign(changed):
                pass
            case _:
                continue
        while isinstance(changed, ast.Subscript):
            changed = changed.value
        yield changed


def _imported_modules(definition: ast.AST) -> Iterator[str]:
    for node in ast.walk(definition):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            package = "." * node.level + (node.module or "")
            yield package
            separator = "." if node.module else ""
            yield from (f"{package}{separator}{alias.name}" for alias in node.names)  # it may be a module


def read_function(function: FunctionType) -> FunctionCode:
    """Reads `function`, with the functions that are defined inside it."""
    code = function.__code__
    bytecode_hash = _bytecode_hash(code)
    linecache.checkcache(code.co_filename)
    text = "".join(linecache.getlines(code.co_filename, function.__globals__))
    all_definitions, all_compiled = _parse(text)

    # The file may have been edited since it was imported. Its text counts only if it gives this very code.
    lines = [
        compiled.co_firstlineno
        for compiled in all_compiled
        if compiled.co_qualname == code.co_qualname and _bytecode_hash(compiled) == bytecode_hash
    ]
    line = min(lines, key=lambda line: abs(line - code.co_firstlineno), default=code.co_firstlineno)
    definitions = [definition for definition in all_definitions if _first_line(definition) == line]
    source_hash = digest(list(map(_without_remarks, definitions)))[:16] if lines and definitions else None

    global_names: set[str] = set()
    attribute_names: set[str] = set()
    assigned: set[str] = set()
    for block in _with_nested(code):
        attribute_names.update(block.co_names)
        for instruction in dis.get_instructions(block):
            if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
                global_names.add(instruction.argval)
            elif instruction.opname in ("STORE_GLOBAL", "STORE_DEREF"):
                assigned.add(instruction.argval)
    changed = [target for definition in definitions for target in _changed_in_place(definition)]
    assigned |= {target.id for target in changed if isinstance(target, ast.Name)}
    return FunctionCode(
        source_hash=source_hash,
        bytecode_hash=bytecode_hash,
        file_text=text,
        global_names=sorted(global_names),
        attribute_names=sorted(attribute_names),
        imported_modules=[name for definition in definitions for name in _imported_modules(definition)],
        changed_variables=assigned & (global_names | set(code.co_freevars)),
        changed_attributes={target.attr for target in changed if isinstance(target, ast.Attribute)},
    )
