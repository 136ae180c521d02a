"""Translates the Python that kernels are written in to LLVM's instructions.

The language has integers, vectors of floats, assignments, `if`, `while`, `for` over a `range`, and calls. It
is so small that a kernel compiles in a fifth of the time that Numba's type inference alone would take.
An argument annotated with a NamedTuple is the address, in bytes, of that tuple's integers.
"""

import ast
import functools
import inspect
import operator
from collections.abc import Mapping, Sequence
from typing import Any

from llvmlite import ir

from longlag.engine.cpu.codegen import vector
from longlag.engine.cpu.codegen.builder import WORD, Builder, Builtin
from longlag.engine.cpu.codegen.vector import Vector

# Each operator on Python numbers, and its instruction on integers. Division is of positive numbers only.
_OPERATORS: dict[type, tuple[Any, str]] = {
    ast.Add: (operator.add, "add"),
    ast.Sub: (operator.sub, "sub"),
    ast.Mult: (operator.mul, "mul"),
    ast.Div: (operator.truediv, "div"),
    ast.FloorDiv: (operator.floordiv, "sdiv"),
    ast.Mod: (operator.mod, "srem"),
    ast.BitOr: (operator.or_, "or_"),
}
_COMPARISONS = {ast.Lt: "<", ast.LtE: "<=", ast.Gt: ">", ast.GtE: ">=", ast.Eq: "==", ast.NotEq: "!="}


def translate(source: str, float_bytes: int) -> ir.Module:
    """A module with the functions that the source lists in `ROUTINES`, and those that they call."""
    namespace: dict[str, Any] = {"__name__": "longlag_kernel"}
    exec(compile(source, "<longlag kernel>", "exec"), namespace)
    module = _Module(
        float_bytes, {node.name: node for node in ast.parse(source).body if isinstance(node, ast.FunctionDef)}
    )
    for routine in namespace["ROUTINES"]:
        module.function(routine).linkage = ""
        module.function(routine).attributes.discard("alwaysinline")
    return module.module


class _Module:
    def __init__(self, float_bytes: int, generated: dict[str, ast.FunctionDef]) -> None:
        self.module, self.float_bytes = ir.Module(), float_bytes
        self._generated = generated
        self._functions: dict[Any, ir.Function] = {}

    def function(self, python: Any) -> ir.Function:
        if python not in self._functions:
            generated = python.__module__ == "longlag_kernel"
            tree: Any = (
                self._generated[python.__name__]
                if generated
                else ast.parse(inspect.getsource(python)).body[0]
            )
            kind = ir.FunctionType(WORD, [WORD] * len(tree.args.args))
            function = self._functions[python] = ir.Function(self.module, kind, python.__name__)
            function.linkage = "internal"
            # A generated function is a long loop, and a copy of it at each call would only slow compiling.
            if not generated:
                function.attributes.add("alwaysinline")
            _Function(self, function, python).write(tree)
        return self._functions[python]


class _Function(ast.NodeVisitor):
    def __init__(self, module: _Module, function: ir.Function, python: Any) -> None:
        self._module, self._function = module, function
        self._globals: Mapping[str, Any] = python.__globals__
        self._annotations = python.__annotations__
        self._builder = Builder(function.append_basic_block(), module.float_bytes)
        self._slots: dict[tuple[str, int | None], Any] = {}
        self._counts: dict[str, int | None] = {}
        """The length of each variable that is a vector, and None for an integer."""

    def write(self, tree: ast.FunctionDef) -> None:
        body = self._function.append_basic_block()
        self._builder.branch(body)
        self._builder.position_at_end(body)
        for argument, value in zip(tree.args.args, self._function.args, strict=True):
            self._assign(argument.arg, value)
        self._block(tree.body)
        self._builder.ret(WORD(0))

    def generic_visit(self, node: ast.AST) -> Any:
        raise SyntaxError(f"A kernel cannot hold {ast.unparse(node)!r}.")

    def _block(self, statements: Sequence[ast.stmt]) -> None:
        for statement in statements:
            self.visit(statement)

    def _assign(self, name: str, value: Any) -> None:
        is_vector = isinstance(value, Vector)
        self._counts[name] = value.count if is_vector else None
        for index, part in enumerate(value.registers) if is_vector else [(None, self._builder.word(value))]:
            if (name, index) not in self._slots:
                self._slots[name, index] = self._builder.variable(part.type)
            self._builder.store(part, self._slots[name, index])

    def visit_Assign(self, node: ast.Assign) -> None:
        (target,), value = node.targets, self.visit(node.value)
        pairs: Any = (
            zip(target.elts, value, strict=True) if isinstance(target, ast.Tuple) else [(target, value)]
        )
        for name, part in pairs:
            self._assign(name.id, part)

    def visit_AugAssign(self, node: ast.AugAssign) -> None:
        self.visit(ast.Assign([node.target], ast.BinOp(node.target, node.op, node.value)))

    def visit_Expr(self, node: ast.Expr) -> None:
        self.visit(node.value)

    def visit_Pass(self, node: ast.Pass) -> None:
        pass

    def visit_Return(self, node: Any) -> None:
        self._builder.ret(self._builder.word(self.visit(node.value)))
        self._builder.position_at_end(self._function.append_basic_block())

    def visit_If(self, node: ast.If) -> None:
        with self._builder.if_else(self._builder.truth(self.visit(node.test))) as branches:
            for branch, statements in zip(branches, (node.body, node.orelse), strict=True):
                with branch:
                    self._block(statements)

    def visit_While(self, node: ast.While) -> None:
        with self._builder.loop_while(lambda: self.visit(node.test)):
            self._block(node.body)

    def visit_For(self, node: Any) -> None:
        limits = [self.visit(argument) for argument in node.iter.args]
        with self._builder.loop(*([0, *limits] if len(limits) == 1 else limits)) as index:
            self._assign(node.target.id, index)
            self._block(node.body)

    def visit_Constant(self, node: ast.Constant) -> Any:
        return node.value

    def visit_Tuple(self, node: ast.Tuple) -> Any:
        return [self.visit(element) for element in node.elts]

    def visit_Name(self, node: ast.Name) -> Any:
        if node.id not in self._counts:
            return self._globals[node.id]
        if (count := self._counts[node.id]) is None:
            return self._builder.load(self._slots[node.id, None])
        indices = range(len(vector.register_counts(count)))
        return Vector([self._builder.load(self._slots[node.id, index]) for index in indices], count)

    def visit_Attribute(self, node: Any) -> Any:
        builder, index = self._builder, self._annotations[node.value.id]._fields.index(node.attr)
        return builder.load(
            builder.gep(builder.inttoptr(self.visit(node.value), WORD.as_pointer()), [WORD(index)])
        )

    def visit_BinOp(self, node: ast.BinOp) -> Any:
        a, b = self.visit(node.left), self.visit(node.right)
        function, instruction = _OPERATORS[type(node.op)]
        if isinstance(a, Vector):
            return vector.each(getattr(self._builder, f"f{instruction}"), a, b)
        if isinstance(a, int) and isinstance(b, int):
            return function(a, b)
        return getattr(self._builder, instruction)(self._builder.word(a), self._builder.word(b))

    def visit_UnaryOp(self, node: ast.UnaryOp) -> Any:
        builder, value = self._builder, self.visit(node.operand)
        if isinstance(node.op, ast.Not):
            return builder.not_(builder.truth(value))
        if isinstance(value, Vector):
            return vector.each(builder.fneg, value)
        return -value if isinstance(value, int | float) else builder.neg(value)

    def visit_Compare(self, node: ast.Compare) -> Any:
        (comparison,), (other,) = node.ops, node.comparators
        a, b = (self._builder.word(self.visit(side)) for side in (node.left, other))
        return self._builder.icmp_signed(_COMPARISONS[type(comparison)], a, b)

    def visit_BoolOp(self, node: ast.BoolOp) -> Any:
        def join(a: ast.expr, b: ast.expr) -> ast.expr:
            true, false = ast.Constant(1), ast.Constant(0)
            return ast.IfExp(a, b, false) if isinstance(node.op, ast.And) else ast.IfExp(a, true, b)

        return self.visit(functools.reduce(join, node.values))

    def visit_IfExp(self, node: ast.IfExp) -> Any:
        builder, result = self._builder, self._builder.variable(WORD)
        with builder.if_else(builder.truth(self.visit(node.test))) as branches:
            for branch, value in zip(branches, (node.body, node.orelse), strict=True):
                with branch:
                    builder.store(builder.word(self.visit(value)), result)
        return builder.load(result)

    def visit_Call(self, node: Any) -> Any:
        builder, arguments = self._builder, [self.visit(argument) for argument in node.args]
        if node.func.id in ("min", "max"):
            name = f"llvm.s{node.func.id}.i64"
            return builder.external(name, WORD, [builder.word(argument) for argument in arguments])
        function = self._globals[node.func.id]
        if isinstance(function, Builtin):
            return function.emit(builder, *arguments)
        return builder.call(
            self._module.function(function), [builder.word(argument) for argument in arguments]
        )
