"""Counts of what a compiled program launches and waits for, read from the text of its optimised HLO."""

import math
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

_LINE = re.compile(r"\s+(?:ROOT )?(%\S+) = (.*?) ([a-z][a-z-]*)\((.*)")


class Instruction(NamedTuple):
    kind: str
    text: str
    operand_sizes: list[int]

    @property
    def is_kernel(self) -> bool:
        return self.kind in ("fusion", "custom-call")

    @property
    def trips(self) -> int | None:
        """A loop's number of steps. If that is not known, each step waits for the host."""
        known = re.search(r'"known_trip_count":\{"n":"(\d+)"', self.text)
        return known and int(known[1])

    @property
    def scope(self) -> str:
        """The path of JAX's functions and named scopes that made it."""
        return "".join(re.findall(r'op_name="([^"]*)"', self.text)[:1])


class Round(NamedTuple):
    """One round of modified policy iteration."""

    launches: int
    """Apart from the sweeps."""
    reads: int
    """How many of those read the model's probabilities."""
    sweep_launches: int
    stride: int
    """The sweeps between two tests."""


class Program:
    def __init__(self, compiled: Any) -> None:
        self.temp = compiled.memory_analysis().temp_size_in_bytes
        self.computations: dict[str, list[Instruction]] = {}
        for header, body in re.findall(r"^((?:ENTRY )?%\S+) .*\{\n((?:  .*\n)*)\}", compiled.as_text(), re.MULTILINE):
            lines = [found.groups() for found in map(_LINE.match, body.splitlines()) if found]
            sizes = {name: _size(shape) for name, shape, _, _ in lines}
            self.computations["ENTRY" if header.startswith("ENTRY") else header] = [
                Instruction(kind, rest, [sizes[name] for name in re.findall(r"%[\w.-]+", rest) if name in sizes])
                for _, _, kind, rest in lines
            ]

    def within(self, loop: Instruction | None = None, nested: bool = True) -> Iterator[Instruction]:
        """The instructions of a loop, or of the program. Those inside its own loops and branches are `nested`."""
        names = ["ENTRY"] if loop is None else re.findall(r"%[\w.-]+", loop.text)
        for instruction in (x for name in names for x in self.computations.get(name, ())):
            yield instruction
            if instruction.kind == "call" or (nested and instruction.kind in ("while", "conditional")):
                yield from self.within(instruction, nested)

    def kernels(self, loop: Instruction | None = None, nested: bool = True) -> list[Instruction]:
        return [x for x in self.within(loop, nested) if x.is_kernel]

    def loops(self, loop: Instruction | None = None) -> list[Instruction]:
        return [x for x in self.within(loop) if x.kind == "while"]

    def round(self, entries: int) -> Round:
        """For the loop in the scope "rounds", on a model of so many probabilities."""
        (rounds,) = (x for x in self.loops() if re.search(r"rounds\)*/while$", x.scope))
        own, sweeps = self.kernels(rounds, nested=False), [x for x in self.loops(rounds) if x.trips]
        reads = sum(entries in x.operand_sizes for x in own)
        if not sweeps:
            return Round(len(own), reads, 0, 0)
        return Round(len(own), reads, len(self.kernels(sweeps[0])), sweeps[0].trips)


def _size(shape: str) -> int:
    """The entries of an array, or 0 for a tuple."""
    array = re.match(r"\w+\[([\d,]*)\]", shape)
    return math.prod(map(int, filter(None, array[1].split(",")))) if array else 0
