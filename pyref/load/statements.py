"""Reads a file's top-level statements, to tell which of them a class needs. Nothing here runs them."""

from __future__ import annotations
import __future__

import ast
import dataclasses
import dis
import inspect
import re
from collections.abc import Collection, Iterable, Iterator
from types import CodeType

from pyref.base import vocabulary

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
_DEFINITIONS = (ast.ClassDef, *_FUNCTIONS)
_IMPORTS = (ast.Import, ast.ImportFrom)
_LOOPS = (ast.For, ast.While)

# Calls that train, save, delete or start a program, by their full dotted names.
_ACTS = re.compile(
    r"(.*\.)?(backward|step|fit|train|main|save\w*|dump|export|tofile|to_(csv|json_file|parquet|pickle)"
    r"|write_(text|bytes)|touch|mkdir|makedirs|unlink|rmdir|rmtree|exit|quit)"
    r"|os\.(remove\w*|rename\w*|replace|truncate|system|popen)|shutil\.(copy\w*|move)|subprocess\..*"
)
# Calls that change what is imported or how it computes, which any class may depend on.
_PREPARES = re.compile(
    r"exec|globals|sys\.(path|modules)\..*|site\..*|os\.(chdir|environ\.(update|setdefault))"
    r"|torch\.(set_|use_|backends\.|library\.).*|.*(patch|register)\w*"
)
# Calls that only put plain values together, as a config is.
_GATHERS = re.compile(r"dict|list|tuple|int|float|min|max|math\..*|.*(Namespace|Dict|namedtuple|parse_args)")


@dataclasses.dataclass(eq=False)
class Statement:
    node: ast.stmt
    code: CodeType
    reads: set[str]  # global names, also those that its functions will read when they are called
    binds: set[str]
    changes: set[str]  # names whose objects it may alter
    acts: bool  # it trains, saves or deletes
    is_basic: bool  # it imports, defines, prepares or gives a setting, so it is run for any class

    @property
    def is_essential(self) -> bool:
        """Whether a class that needs this statement is no use once it has failed."""
        return isinstance(self.node, (*_DEFINITIONS, *_IMPORTS))


def read(tree: ast.Module, filename: str) -> list[Statement]:
    reader = _Reader(tree, filename)
    statements = [reader.statement(node) for node in _separated(tree.body)]
    # What changes an object may change the one that it was taken from, as with parser.add_argument_group().
    for taker in reversed(statements):
        if not isinstance(taker.node, ast.Assign):
            continue
        source = _root(taker.node.value)
        is_new = isinstance(taker.node.value, ast.Call) and source in {*reader.imported, *reader.functions}
        for statement in statements:
            if not is_new and statement.changes & taker.binds:
                statement.changes.add(source)
    return statements


def names_in(expressions: Iterable[str]) -> set[str]:
    """Every word that could be a name. An expression's syntax is checked when it is evaluated."""
    return {word for text in expressions for word in re.findall(r"(?<![\w.])\w+", text)}


def needed(
    statements: list[Statement], names: Collection[str], given: Iterable[Statement] = ()
) -> set[Statement]:
    """The statements that give these names their final values, and all that those and the given ones use."""
    chosen: set[Statement] = set()
    end = len(statements)
    pending = [(name, end) for name in names]
    seen = set()

    def choose(statement: Statement) -> None:
        chosen.add(statement)
        is_deferred = any(isinstance(n, (*_DEFINITIONS, ast.Lambda)) for n in ast.walk(statement.node))
        before = end if is_deferred else statements.index(statement)
        pending.extend((name, before) for name in statement.reads)

    for statement in given:
        choose(statement)
    while pending:
        name, before = use = pending.pop()
        if use in seen:
            continue
        seen.add(use)
        binders = [s for s in statements[:before] if name in s.binds]
        # One that acts is a last resort, as when the function that parses the arguments also saves them.
        binders = [s for s in binders if not s.acts] or [s for s in binders if not isinstance(s.node, _LOOPS)]
        for statement in binders + [s for s in statements if name in s.changes and not s.acts]:
            if statement not in chosen:
                choose(statement)
    return chosen


def for_class(statements: list[Statement], names: Collection[str]) -> set[Statement]:
    """What is run of the file under review: what the names need, and what inference looks among."""
    basic = [s for s in statements if s.is_basic]
    definitions = {s for s in basic if isinstance(s.node, _DEFINITIONS)}
    to_define = {name for s in definitions for name in _globals(s.code, "LOAD", into_functions=False)}
    # A class that is only another's base is defined without the data that its methods would read.
    to_define -= {name for s in definitions for name in s.binds}
    return definitions | needed(statements, {*names, *to_define}, set(basic) - definitions)


def for_import(statements: list[Statement]) -> set[Statement]:
    """What is run of a file that another imports, and may use in any way: all that does not act."""
    classes = {name for s in statements if isinstance(s.node, ast.ClassDef) for name in s.binds}
    return needed(statements, classes) | {s for s in statements if not s.acts}


def _separated(body: list[ast.stmt]) -> Iterator[ast.stmt]:
    """Gives each imported name a statement of its own, and leaves out what only a script's run reaches."""
    for node in body:
        if isinstance(node, ast.If) and ast.unparse(node.test) == "__name__ == '__main__'":
            yield from _separated(node.orelse)
        elif isinstance(node, ast.Import):
            yield from (ast.copy_location(ast.Import([alias]), node) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            for alias in node.names:
                yield ast.copy_location(ast.ImportFrom(node.module, [alias], node.level), node)
        else:
            yield node


class _Reader:
    def __init__(self, tree: ast.Module, filename: str) -> None:
        self.filename = filename
        code = compile(tree, filename, "exec", dont_inherit=True)
        self.flags = code.co_flags & __future__.annotations.compiler_flag
        self.imported: dict[str, str] = {}  # full names, by the name that the file uses
        self.functions: dict[str, list[ast.AST]] = {}  # what a call of each name may run
        for node in ast.walk(tree):
            if isinstance(node, ast.ImportFrom):
                self.imported.update((a.asname or a.name, f"{node.module}.{a.name}") for a in node.names)
            elif isinstance(node, ast.Import):
                for alias in node.names:
                    first = alias.name.partition(".")[0]
                    self.imported[alias.asname or first] = alias.name if alias.asname else first
            elif isinstance(node, _FUNCTIONS):
                self.functions.setdefault(node.name, []).extend(node.body)
            elif isinstance(node, ast.ClassDef):
                bodies = self.functions.setdefault(node.name, [])
                for method in node.body:
                    if isinstance(method, _FUNCTIONS) and method.name in ("__init__", "__post_init__"):
                        bodies.extend(method.body)
        self.functions.pop("__init__", None)  # super().__init__() does not reach every class

    def statement(self, node: ast.stmt) -> Statement:
        self._drop_acts(node)
        code = compile(ast.Module([node], []), self.filename, "exec", self.flags, dont_inherit=True)
        reads, binds = _globals(code, "LOAD"), _globals(code, ("STORE", "DELETE"), into_functions=False)
        if isinstance(node, (*_DEFINITIONS, *_IMPORTS)):
            decorators = {_root(decorator) for decorator in getattr(node, "decorator_list", [])}
            # A decorator may put the definition in a registry, where the class then finds it.
            return Statement(node, code, reads, binds, decorators - self.imported.keys(), False, True)
        reached = list(self._reached(node))
        binds.update(name for n in reached if isinstance(n, ast.Global) for name in n.names)
        calls = [self._dotted(call.func) for call in _calls(reached)]
        assigned = {_root(target) for n in reached for target in _assigned(n)}
        changes = assigned | set(self._handed_over(node, reached)) - self.imported.keys()
        changes -= {"super"}  # every class reads that name
        acts = self._acts(node)
        meanings = {vocabulary.meaning(name, binds) for name in binds} - {None}
        is_record = isinstance(getattr(node, "value", None), ast.Dict)
        is_plain = all(map(_GATHERS.fullmatch, calls)) and bool(calls or meanings or is_record or not reads)
        is_setting = isinstance(node, (ast.Assign, ast.AnnAssign)) and (is_plain or "config" in meanings)
        defines = any(isinstance(n, (*_DEFINITIONS, *_IMPORTS)) for n in _executed(node))
        prepares = any(_PREPARES.fullmatch(self._dotted(call.func)) for call in _calls(_executed(node)))
        is_basic = is_setting or defines or prepares or bool(assigned & self.imported.keys())
        return Statement(node, code, reads, binds, changes, acts, is_basic and not acts)

    def _handed_over(self, node: ast.stmt, reached: list[ast.AST]) -> Iterator[str]:
        """The objects of calls made for their effect, as in parser.add_argument(...) or fix(Block)."""
        effects = [n.value for n in reached if isinstance(n, ast.Expr) and isinstance(n.value, ast.Call)]
        yield from (_root(call.func) for call in effects if isinstance(call.func, ast.Attribute))
        sets_something = any(_root(target) != "self" for n in reached for target in _assigned(n))
        for call in _calls(_executed(node)):
            if sets_something or (call in effects and not isinstance(node, _LOOPS)):
                values = [*call.args, *(keyword.value for keyword in call.keywords)]
                yield from (value.id for value in values if isinstance(value, ast.Name))

    def _drop_acts(self, node: ast.AST) -> None:
        """Takes the training and saving out of an if, a try or a with, which may also define things."""
        if not isinstance(node, (ast.If, ast.Try, ast.With, ast.ExceptHandler)):
            return
        for block in (getattr(node, field, []) for field in ("body", "orelse", "handlers", "finalbody")):
            for index, inner in enumerate(block):
                self._drop_acts(inner)
                if isinstance(inner, (ast.Expr, ast.With, *_LOOPS)) and self._acts(inner):
                    block[index] = ast.copy_location(ast.Pass(), inner)

    def _acts(self, node: ast.AST) -> bool:
        calls = _calls(self._reached(node))
        return any(_ACTS.fullmatch(self._dotted(call.func)) or _opens_to_write(call) for call in calls)

    def _reached(self, node: ast.AST) -> Iterator[ast.AST]:
        """All that running a node may run, through the file's own functions and methods."""
        pending, called = [node], set()
        while pending:
            for n in _executed(pending.pop()):
                yield n
                name = self._dotted(n.func).rpartition(".")[2] if isinstance(n, ast.Call) else ""
                if name not in called:
                    called.add(name)
                    pending.extend(self.functions.get(name, []))

    def _dotted(self, node: ast.expr) -> str:
        if isinstance(node, ast.Attribute):
            return f"{self._dotted(node.value)}.{node.attr}"
        return self.imported.get(node.id, node.id) if isinstance(node, ast.Name) else ""


def _executed(node: ast.AST) -> Iterator[ast.AST]:
    """Like ast.walk, but it stays out of the bodies of functions, which defining them does not run."""
    yield node
    if not isinstance(node, (*_FUNCTIONS, ast.Lambda)):
        for child in ast.iter_child_nodes(node):
            yield from _executed(child)


def _calls(nodes: Iterable[ast.AST]) -> Iterator[ast.Call]:
    return (node for node in nodes if isinstance(node, ast.Call))


def _assigned(node: ast.AST) -> Iterator[ast.expr]:
    """The object, if any, that a node sets an attribute or an item of."""
    if isinstance(node, (ast.Attribute, ast.Subscript)) and not isinstance(node.ctx, ast.Load):
        yield node.value
    elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith(("setattr", "__setattr__")):
        yield from node.args[:1]


def _root(node: ast.expr) -> str:
    """The name that a chain such as a.b[0].c() starts from."""
    while isinstance(node, (ast.Attribute, ast.Subscript, ast.Call)):
        node = node.func if isinstance(node, ast.Call) else node.value
    return node.id if isinstance(node, ast.Name) else ""


def _opens_to_write(call: ast.Call) -> bool:
    modes = [*call.args[:2], *(keyword.value for keyword in call.keywords if keyword.arg == "mode")]
    constants = [str(mode.value) for mode in modes if isinstance(mode, ast.Constant)]
    writes = any(re.fullmatch(r"[wax][bt+]*|rb?\+b?", mode) for mode in constants)
    return writes and ast.unparse(call.func).rpartition(".")[2] in ("open", "File")


def _globals(code: CodeType, action: str | tuple[str, ...], into_functions: bool = True) -> set[str]:
    """The global names that code loads, stores or deletes. The compiler has already told them from locals."""
    acting = (step for step in dis.get_instructions(code) if step.opname.startswith(action))
    names = {step.argval for step in acting if step.opname.endswith(("_NAME", "_GLOBAL", "_GLOBALS"))}
    for inner in code.co_consts:
        is_class_body = isinstance(inner, CodeType) and not inner.co_flags & inspect.CO_OPTIMIZED
        if isinstance(inner, CodeType) and action == "LOAD" and (into_functions or is_class_body):
            names |= _globals(inner, action, into_functions)
    return names
