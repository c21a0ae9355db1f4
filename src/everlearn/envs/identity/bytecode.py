"""Static analysis of a function's bytecode: what it computes, reads and writes.

Bytecode is used because notebook code has no source file, and a file may be edited after import.
"""

import dis
import re
from bisect import bisect_left
from collections import deque
from dataclasses import dataclass, field
from functools import lru_cache
from types import CodeType
from typing import Any, NamedTuple

import numpy as np

_IGNORED_OPCODES = {"EXTENDED_ARG", "NOP", "NOT_TAKEN", "PRECALL", "PUSH_NULL", "RESUME"}
_LOCAL_OPCODE = re.compile("(?:LOAD|STORE)_FAST")
_MUTATING_METHODS = {
    *("add", "append", "appendleft", "clear", "discard", "extend", "fill", "insert", "pop"),
    *("popitem", "popleft", "remove", "reverse", "rotate", "setdefault", "sort", "update"),
}
_CONSTRUCTORS = ("__init__", "__post_init__")


class Instruction(NamedTuple):
    """An instruction without line numbers, table indices or byte offsets."""

    name: str
    argument: Any
    stack_effect: int = 0


class Reference(NamedTuple):
    """An expression `root.a.b`, where `root` is a variable or the name of an imported module."""

    scope: str
    """One of "variable" (global or closure), "import", "self", "class" and "unknown"."""
    root: str = ""
    attributes: tuple[str, ...] = ()

    @property
    def key(self) -> str:
        """The last name, with a leading dot if it is an attribute."""
        return f".{self.attributes[-1]}" if self.attributes else self.root


_UNKNOWN = Reference("unknown")


@dataclass
class Accesses:
    """What code reads and writes. Writes are identified by `Reference.key`."""

    reads: list[Reference] = field(default_factory=list)
    assigned: set[str] = field(default_factory=set)
    """Variables, and attributes of classes and of objects in variables."""
    assigned_on_self: set[str] = field(default_factory=set)
    """Instance attributes that are assigned outside the constructor."""
    mutated: set[str] = field(default_factory=set)
    """Containers that are modified in place."""
    aliases: set[tuple[str, str]] = field(default_factory=set)
    """Pairs (target, source) of assignments such as `self.log = LOG`."""

    def is_state(self, key: str, value: Any) -> bool:
        """Return whether the code writes to variable or attribute `key`, which holds `value`."""
        is_container = isinstance(value, list | dict | set | deque | bytearray | np.ndarray)
        return key in self.assigned or (is_container and key in self.mutated)

    def add_writes(self, other: "Accesses") -> None:
        """Merge the writes of `other`, and propagate mutations through aliases."""
        self.assigned |= other.assigned
        self.assigned_on_self |= other.assigned_on_self
        self.mutated |= other.mutated
        self.aliases |= other.aliases
        self.mutated |= {source for target, source in self.aliases if target in self.mutated}


@lru_cache(maxsize=4096)
def read_instructions(code: CodeType) -> tuple[Instruction, ...]:
    """Return the instructions of `code`, independent of its docstring and line numbers."""
    bytecode = dis.Bytecode(code)
    instructions: list[Instruction] = []
    offsets: list[int] = []
    jump_indices = []
    for raw in bytecode:
        if raw.opname in _IGNORED_OPCODES:
            continue
        if raw.opname == "STORE_NAME" and raw.argval in ("__doc__", "__firstlineno__"):
            del instructions[-1], offsets[-1]
            continue
        if raw.opcode in dis.hasjrel:
            jump_indices.append(len(instructions))
        parts = _normalize_instruction(raw, code)
        instructions += parts
        offsets += [raw.offset] * len(parts)
    for index in jump_indices:
        target = bisect_left(offsets, instructions[index].argument)
        instructions[index] = instructions[index]._replace(argument=target)
    handlers = [
        [bisect_left(offsets, offset) for offset in (entry.start, entry.end, entry.target)]
        for entry in bytecode.exception_entries  # type: ignore[attr-defined]
    ]
    return (*instructions, Instruction("EXCEPTION_TABLE", handlers))


def _normalize_instruction(raw: dis.Instruction, code: CodeType) -> list[Instruction]:
    # Python 3.13 fuses two accesses to locals if they are on one line.
    if (names := _LOCAL_OPCODE.findall(raw.opname)) and raw.opname != "LOAD_FAST_AND_CLEAR":
        arguments = raw.argval if isinstance(raw.argval, tuple) else (raw.argval,)
        return list(map(Instruction, names, arguments))
    if raw.opname == "BINARY_OP" and raw.argrepr == "[]":  # Python 3.14
        return [Instruction("BINARY_SUBSCR", None)]
    name = "LOAD_ATTR" if raw.opname == "LOAD_METHOD" else raw.opname
    argument = code.co_consts[raw.arg or 0] if raw.opcode in dis.hasconst else raw.argval
    return [Instruction(name, argument, dis.stack_effect(raw.opcode, raw.arg, jump=False))]


@lru_cache(maxsize=4096)
def find_accesses(code: CodeType) -> Accesses:
    """Return the accesses of `code` and its nested code. The result must not be modified."""
    accesses = Accesses()
    _Interpreter(code, accesses, set(code.co_freevars)).run_instructions()
    return accesses


class _Interpreter:
    """Tracks references on the value stack, in one linear pass that ignores branches."""

    def __init__(self, code: CodeType, accesses: Accesses, closure_names: set[str]) -> None:
        self._code, self._accesses = code, accesses
        self._closure_names = closure_names & set(code.co_freevars)
        self._stack: list[Reference] = []
        self._locals = {"self": Reference("self"), "cls": Reference("class")}
        self._constants: list[Any] = []

    def run_instructions(self) -> None:
        for instruction in read_instructions(self._code):
            self._execute_instruction(*instruction)

    def _execute_instruction(self, name: str, argument: Any, stack_effect: int) -> None:
        accesses, stack = self._accesses, self._stack
        is_variable = name.endswith("_GLOBAL") or (
            name.endswith("_DEREF") and argument in self._closure_names
        )
        if name == "LOAD_NAME" or (is_variable and name.startswith("LOAD")):
            self._push_read(Reference("variable", argument))
        elif is_variable and name.startswith("STORE"):
            self._pop_references()
            accesses.assigned.add(argument)
        elif name in ("LOAD_FAST", "LOAD_DEREF"):
            stack.append(self._locals.get(argument, _UNKNOWN))
        elif name in ("STORE_FAST", "STORE_DEREF"):
            self._locals[argument] = self._pop_references()
        elif name in ("LOAD_ATTR", "IMPORT_FROM"):
            owner = self._pop_references()
            if name == "IMPORT_FROM":
                stack.append(owner)
            self._load_attribute(owner, argument)
        elif name == "STORE_ATTR":
            self._store_attribute(self._pop_references(), argument, self._pop_references())
        elif name in ("BINARY_SUBSCR", "STORE_SUBSCR", "DELETE_SUBSCR", "STORE_SLICE"):
            self._pop_references(2 if name == "STORE_SLICE" else 1)
            if name != "BINARY_SUBSCR":  # An item stands for its container.
                accesses.mutated.add(self._pop_references().key)
        elif name == "COPY":
            stack.append(stack[-argument] if argument <= len(stack) else _UNKNOWN)
        elif name == "SWAP" and argument <= len(stack):
            stack[-1], stack[-argument] = stack[-argument], stack[-1]
        elif name == "IMPORT_NAME":
            level, from_names = self._constants[-2:]
            module = Reference("import", "." * level + argument)
            self._push_read(module)
            if not from_names:  # `import a.b` binds `a`.
                stack[-1] = module._replace(root=argument.partition(".")[0])
        elif name in ("LOAD_CONST", "LOAD_SMALL_INT"):
            self._constants.append(argument)
            stack.append(_UNKNOWN)
            if isinstance(argument, CodeType):
                _Interpreter(argument, accesses, self._closure_names).run_instructions()
        elif name == "CALL":
            self._pop_references(argument)
            is_type_call = self._pop_references() == Reference("variable", "type")
            stack.append(Reference("class") if is_type_call else _UNKNOWN)
        elif name.startswith(("POP", "JUMP", "STORE", "KW_NAMES")):
            self._pop_references(-stack_effect)
        else:
            self._pop_references(1 - stack_effect)
            stack.append(_UNKNOWN)

    def _load_attribute(self, owner: Reference, name: str) -> None:
        if name in _MUTATING_METHODS:
            self._accesses.mutated.add(owner.key)
        if name == "__class__":
            self._stack.append(Reference("class"))
            return
        reads = self._accesses.reads
        if reads and reads[-1] is owner and owner.scope == "variable":
            reads.pop()  # Only the attribute is read.
        self._push_read(owner._replace(attributes=(*owner.attributes, name)))

    def _store_attribute(self, owner: Reference, name: str, value: Reference) -> None:
        self._accesses.aliases.add((f".{name}", value.key))
        if owner == Reference("self"):
            if self._code.co_name not in _CONSTRUCTORS:
                self._accesses.assigned_on_self.add(f".{name}")
        elif owner.scope in ("class", "variable", "import"):
            self._accesses.assigned.add(f".{name}")

    def _push_read(self, reference: Reference) -> None:
        self._stack.append(reference)
        if reference.scope in ("variable", "import"):
            self._accesses.reads.append(reference)

    def _pop_references(self, count: int = 1) -> Reference:
        value = _UNKNOWN
        for _ in range(count):
            value = self._stack.pop() if self._stack else _UNKNOWN
        return value
