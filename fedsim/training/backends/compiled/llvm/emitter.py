"""Writing LLVM's intermediate representation with Python's operators and loops.

A kernel is a Python function that runs once, on symbolic values, and leaves instructions behind.
Python's own `for` and `if` unroll and choose at that time; `Emitter.range` and `Emitter.when`
become loops and branches of the machine code.
"""

import inspect
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any, TypeAlias

from llvmlite import ir

Operand: TypeAlias = "Value | float"

BOOL, WORD, LONG = ir.IntType(1), ir.IntType(32), ir.IntType(64)
SINGLE, DOUBLE = ir.FloatType(), ir.DoubleType()
POINTER = ir.PointerType()
_KERNEL = ir.FunctionType(ir.VoidType(), [POINTER, LONG])


class Value:
    """A number or a vector. Where the two meet, the number fills every lane."""

    def __init__(self, emitter: "Emitter", raw: Any) -> None:
        self.emitter, self.raw = emitter, raw

    @property
    def is_vector(self) -> bool:
        return isinstance(self.raw.type, ir.VectorType)

    @property
    def is_integer(self) -> bool:
        return isinstance(getattr(self.raw.type, "element", self.raw.type), ir.IntType)

    @property
    def is_truth(self) -> bool:
        return bool(getattr(self.raw.type, "element", self.raw.type) == BOOL)

    def _apply(self, for_integers: str, for_floats: str, *operands: Operand) -> "Value":
        build = getattr(self.emitter.builder, for_integers if self.is_integer else for_floats)
        return Value(self.emitter, build(*self.emitter.alike(*operands)))

    def _compare(self, relation: str, other: Operand) -> "Value":
        """False where either side is not a number."""
        builder = self.emitter.builder
        compare = builder.icmp_signed if self.is_integer else builder.fcmp_ordered
        return Value(self.emitter, compare(relation, *self.emitter.alike(self, other)))

    def __add__(self, other: Operand) -> "Value":
        return self._apply("add", "fadd", self, other)

    def __sub__(self, other: Operand) -> "Value":
        return self._apply("sub", "fsub", self, other)

    def __rsub__(self, other: Operand) -> "Value":
        return self._apply("sub", "fsub", other, self)

    def __mul__(self, other: Operand) -> "Value":
        return self._apply("mul", "fmul", self, other)

    def __truediv__(self, other: Operand) -> "Value":
        """Integers divide with truncation."""
        return self._apply("sdiv", "fdiv", self, other)

    def __rtruediv__(self, other: Operand) -> "Value":
        return self._apply("sdiv", "fdiv", other, self)

    def __neg__(self) -> "Value":
        return self._apply("neg", "fneg", self)

    def __xor__(self, other: Operand) -> "Value":
        return self._apply("xor", "", self, other)

    def __or__(self, other: Operand) -> "Value":
        return self._apply("or_", "", self, other)

    def __lshift__(self, other: Operand) -> "Value":
        return self._apply("shl", "", self, other)

    def __rshift__(self, other: Operand) -> "Value":
        """Shifts zeros in."""
        return self._apply("lshr", "", self, other)

    def __lt__(self, other: Operand) -> "Value":
        return self._compare("<", other)

    def __le__(self, other: Operand) -> "Value":
        return self._compare("<=", other)

    def __gt__(self, other: Operand) -> "Value":
        return self._compare(">", other)

    def __ge__(self, other: Operand) -> "Value":
        return self._compare(">=", other)

    __radd__, __rmul__ = __add__, __mul__

    def __and__(self, other: Operand) -> "Value":
        return self._apply("and_", "", self, other)

    def __invert__(self) -> "Value":
        return self._apply("not_", "", self)

    def equals(self, other: Operand) -> "Value":
        return self._compare("==", other)

    def is_nan(self) -> "Value":
        return Value(self.emitter, self.emitter.builder.fcmp_unordered("uno", self.raw, self.raw))

    def to(self, element: Any) -> "Value":
        """The same number in another type."""
        have = getattr(self.raw.type, "element", self.raw.type)
        if have == element:
            return self
        if self.is_integer != isinstance(element, ir.IntType):
            name = "sitofp" if self.is_integer else "fptosi"
        elif self.is_integer:
            name = "trunc" if have.width > element.width else "sext"
        else:
            name = "fptrunc" if have == DOUBLE else "fpext"
        return self._cast(name, element)

    def bits_as(self, element: Any) -> "Value":
        return self._cast("bitcast", element)

    def _cast(self, name: str, element: Any) -> "Value":
        kind = ir.VectorType(element, self.raw.type.count) if self.is_vector else element
        return Value(self.emitter, getattr(self.emitter.builder, name)(self.raw, kind))


class Array:
    """Memory, by the address of its first element. As an argument, reals in the workspace."""

    def __init__(self, emitter: "Emitter", raw: Any, element: Any) -> None:
        self.emitter, self.raw, self.element = emitter, raw, element

    def __add__(self, index: Operand) -> "Array":
        if isinstance(index, int) and not index:
            return self
        place = index.raw if isinstance(index, Value) else LONG(index)
        raw = self.emitter.builder.gep(self.raw, [place], True, source_etype=self.element)
        return Array(self.emitter, raw, self.element)

    def __getitem__(self, index: Operand) -> Value:
        return self._load(index, self.element)

    def vector(self, index: Operand = 0, mask: Value | None = None) -> Value:
        """Lanes that the mask leaves out are not read, and are zero."""
        kind = ir.VectorType(self.element, self.emitter.lanes)
        if mask is None:
            return self._load(index, kind)
        return self._masked("load", kind, [(self + index).raw, WORD(4), mask.raw, kind(None)])

    def store(self, vector: Value, mask: Value | None = None) -> None:
        if mask is None:
            self[0] = vector
        else:
            self._masked("store", ir.VoidType(), [vector.raw, self.raw, WORD(4), mask.raw])

    def gather(self, stride: Value, mask: Value) -> Value:
        """A vector of every `stride`-th element."""
        kind = ir.VectorType(self.element, self.emitter.lanes)
        return self._masked("gather", kind, [self._every(stride), WORD(4), mask.raw, kind(None)])

    def scatter(self, stride: Value, vector: Value, mask: Value) -> None:
        self._masked("scatter", ir.VoidType(), [vector.raw, self._every(stride), WORD(4), mask.raw])

    def _every(self, stride: Value) -> Any:
        k, size = self.emitter, 8 if self.element == DOUBLE else 4
        first = Value(k, k.builder.ptrtoint(self.raw, LONG))
        addresses = k.places(k.constant(0)).to(LONG) * (stride * size) + first
        return k.builder.inttoptr(addresses.raw, ir.VectorType(POINTER, k.lanes))

    def _masked(self, name: str, result: Any, raws: list[Any]) -> Value:
        lanes = f"v{self.emitter.lanes}"
        places = f"{lanes}p0" if name in ("gather", "scatter") else "p0"
        name = f"llvm.masked.{name}.{lanes}{self.element.intrinsic_name}.{places}"
        return self.emitter.intrinsic(name, result, raws)

    def _load(self, index: Operand, kind: Any) -> Value:
        return Value(self.emitter, self.emitter.builder.load((self + index).raw, align=4, typ=kind))

    def __setitem__(self, index: Operand, value: Operand) -> None:
        """A vector fills as many elements as it has lanes."""
        raw = value.raw if isinstance(value, Value) else self.element(value)
        self.emitter.builder.store(raw, (self + index).raw, align=4)

    def take_next(self) -> Value:
        """Add one to the first element, as one step for all threads, and return what it was."""
        return Value(
            self.emitter, self.emitter.builder.atomic_rmw("add", self.raw, LONG(1), "monotonic")
        )


class Integers(Array):
    """As an argument, memory that holds 64-bit integers."""


class Doubles(Array):
    """As an argument, memory that holds float64, whatever the model's precision."""


class Rest(Array):
    """As the last argument, all further ones."""

    def __init__(self, emitter: "Emitter", raw: Any, workspace: Value) -> None:
        super().__init__(emitter, raw, LONG)
        self._workspace, self._taken = workspace, 0

    def integer(self) -> Value:
        self._taken += 1
        return self[self._taken - 1]

    def double(self) -> Value:
        return self.integer().bits_as(DOUBLE)

    def reals(self, element: Any = None) -> Array:
        return self.emitter.array(self._workspace + self.integer(), element or self.emitter.real)


class Double(Value):
    """As an argument, a float64. A plain `Value` is a 64-bit integer."""


class Variable:
    """A value that a loop changes. LLVM keeps it in a register."""

    def __init__(self, first: Value) -> None:
        self._emitter, builder = first.emitter, first.emitter.builder
        with builder.goto_entry_block():
            self._place = builder.alloca(first.raw.type)
        self.value = first

    @property
    def value(self) -> Value:
        return Value(self._emitter, self._emitter.builder.load(self._place))

    @value.setter
    def value(self, value: Value) -> None:
        self._emitter.builder.store(value.raw, self._place)


class Emitter:
    """Appends instructions to one function."""

    def __init__(self, function: Any, real: Any, lanes: int, registers: int) -> None:
        self.builder = ir.IRBuilder(function.append_basic_block())
        self.real, self.lanes, self.registers = real, lanes, registers
        """The model's number type, how many of them make a vector, and how many vectors fit."""

    @property
    def is_double(self) -> bool:
        return bool(self.real == DOUBLE)

    def constant(self, number: float, kind: Any = LONG) -> Value:
        return Value(self, kind(number))

    def splat(self, value: Operand) -> Value:
        """A vector with `value` in each lane."""
        value = value if isinstance(value, Value) else self.constant(value, self.real)
        kind = ir.VectorType(value.raw.type, self.lanes)
        if isinstance(value.raw, ir.Constant):
            return Value(self, kind([value.raw] * self.lanes))
        first = self.builder.insert_element(kind(ir.Undefined), value.raw, WORD(0))
        everywhere = ir.VectorType(WORD, self.lanes)(None)
        return Value(self, self.builder.shuffle_vector(first, first, everywhere))

    def places(self, first: Value) -> Value:
        """The 32-bit vector `first`, `first` + 1, and so on."""
        return Value(self, ir.VectorType(WORD, self.lanes)(list(range(self.lanes)))) + first.to(
            WORD
        )

    def alike(self, *operands: Operand) -> list[Any]:
        """The operands in one type, for LLVM. Without a `Value` among them, that is a real."""
        known = [operand for operand in operands if isinstance(operand, Value)]
        kind = known[0].raw.type if known else self.real
        element = getattr(kind, "element", kind)
        values = [v if isinstance(v, Value) else self.constant(v, element) for v in operands]
        has_vector = any(value.is_vector for value in values)
        return [(self.splat(v) if has_vector and not v.is_vector else v).raw for v in values]

    def where(self, condition: Value, then: Operand, otherwise: Operand) -> Value:
        choices = [Value(self, raw) for raw in self.alike(then, otherwise)]
        if condition.is_vector and not choices[0].is_vector:
            choices = [self.splat(choice) for choice in choices]
        return Value(self, self.builder.select(condition.raw, *(c.raw for c in choices)))

    def minimum(self, value: Value, bound: Operand) -> Value:
        """Not a number if `value` is none, as in `maximum`."""
        return self.where(value > bound, bound, value)

    def maximum(self, value: Value, bound: Operand) -> Value:
        return self.where(value < bound, bound, value)

    def math(self, name: str, *operands: Operand) -> Value:
        """One of LLVM's functions of floats, such as `sqrt`."""
        raws = self.alike(*operands)
        kind = raws[0].type
        vector = f"v{kind.count}" if isinstance(kind, ir.VectorType) else ""
        suffix = vector + getattr(kind, "element", kind).intrinsic_name
        return self.intrinsic(f"llvm.{name}.{suffix}", kind, raws)

    def fma(self, left: Operand, right: Operand, addend: Operand) -> Value:
        return self.math("fmuladd", left, right, addend)

    def shuffle(self, first: Value, second: Value, places: list[int]) -> Value:
        """These lanes of the two vectors laid end to end."""
        chosen = ir.VectorType(WORD, len(places))(places)
        return Value(self, self.builder.shuffle_vector(first.raw, second.raw, chosen))

    def over_lanes(self, combine: Callable[[Value, Value], Value], vector: Value) -> Value:
        """One number, by combining halves."""
        while half := vector.raw.type.count // 2:
            halves = (self.shuffle(vector, vector, [*range(n, n + half)]) for n in (0, half))
            vector = combine(*halves)
        return Value(self, self.builder.extract_element(vector.raw, WORD(0)))

    def sum_of_lanes(self, vector: Value) -> Value:
        return self.over_lanes(Value.__add__, vector)

    def first_lanes(self, count: Value) -> Value:
        """A mask."""
        return self.places(self.constant(0)) < count.to(WORD)

    def intrinsic(self, name: str, result: Any, raws: list[Any]) -> Value:
        module, signature = self.builder.module, ir.FunctionType(result, [r.type for r in raws])
        function = module.globals.get(name) or ir.Function(module, signature, name)
        return Value(self, self.builder.call(function, raws))

    def range(self, start: Operand, stop: Operand, step: Operand = 1) -> Iterator[Value]:
        """A loop upward. The body of the `for` statement runs once, and must not leave it."""
        builder = self.builder
        first, last = (v if isinstance(v, Value) else self.constant(int(v)) for v in (start, stop))
        before, body, after = builder.block, *(builder.append_basic_block() for _ in range(2))
        builder.cbranch((first < last).raw, body, after)
        builder.position_at_end(body)
        index = Value(self, builder.phi(LONG))
        index.raw.add_incoming(first.raw, before)
        yield index
        following = index + step
        index.raw.add_incoming(following.raw, builder.block)
        builder.cbranch((following < last).raw, body, after)
        builder.position_at_end(after)

    def when(self, condition: Value) -> AbstractContextManager[object]:
        block: AbstractContextManager[object] = self.builder.if_then(condition.raw)
        return block

    def array(self, address: Value, element: Any) -> Array:
        return Array(self, self.builder.inttoptr(address.raw, POINTER), element)

    def scratch(self, count: int) -> Array:
        """Room for so many integers on the stack."""
        with self.builder.goto_entry_block():
            return Array(
                self, self.builder.bitcast(self.builder.alloca(LONG, count), POINTER), LONG
            )

    def call(self, address: Value, arguments: Array, workspace: Value) -> None:
        """Call the kernel at `address`."""
        function = self.builder.inttoptr(address.raw, _KERNEL.as_pointer())
        self.builder.call(function, [arguments.raw, workspace.raw])


def emit_kernel(
    name: str, body: Callable[..., None], real_bits: int, vector_bits: int, registers: int
) -> str:
    """A kernel takes a pointer to its arguments, of 64 bits each, whose types are its annotations.

    It also takes the address of a workspace, from which an `Array` argument counts its bytes.
    """
    module, real = ir.Module(), DOUBLE if real_bits == 64 else SINGLE
    function = ir.Function(module, _KERNEL, name)
    emitter = Emitter(function, real, vector_bits // real_bits, registers)
    given = Rest(emitter, function.args[0], Value(emitter, function.args[1]))
    readers: dict[type, Callable[[], object]] = {
        Value: given.integer,
        Double: given.double,
        Array: given.reals,
        Integers: lambda: emitter.array(given.integer(), LONG),
        Doubles: lambda: emitter.array(given.integer(), DOUBLE),
        Rest: lambda: given,
    }
    _, *parameters = inspect.signature(body).parameters.values()
    body(emitter, *[readers[p.annotation]() for p in parameters if p.kind is not p.KEYWORD_ONLY])
    emitter.builder.ret_void()
    return str(module)


def emit_each(name: str) -> str:
    """The function `(first, stop, calls)` makes these calls, each a kernel and its arguments."""
    module = ir.Module()
    function = ir.Function(module, ir.FunctionType(ir.VoidType(), [LONG, LONG, POINTER]), name)
    k = Emitter(function, DOUBLE, 1, 0)
    first, stop, calls = function.args
    table = Array(k, calls, LONG)
    for place in k.range(Value(k, first), Value(k, stop)):
        k.call(table[2 * place], k.array(table[2 * place + 1], LONG), k.constant(0))
    k.builder.ret_void()
    return str(module)
