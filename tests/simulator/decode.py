"""Turns PTX text into the table of instructions that `machine.cpp` runs. Whatever is not modelled raises."""

import re
import struct
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tests.simulator.library import enum

_OPS, _KINDS, _MODES, _FLAGS, _SPECIALS = map(enum, ("Op", "Kind", "Mode", "Flag", "Special"))
_SHARED_START = 1024  # as in memory.h
_KIND_NAMES = {"b": "unsigned", "u": "unsigned", "s": "signed", "f": "float", "bf": "bfloat", "tf": "tfloat"}
# Opcodes whose `Op` has another name. The first that fits counts.
_RENAMED = {
    "cp.async.commit_group": "copy_commit",
    "cp.async.wait_group": "copy_wait",
    "cp.async": "copy",
    "wgmma.mma_async": "wgmma",
    "wgmma.commit_group": "wgmma_commit",
    "wgmma.wait_group": "wgmma_wait",
    "wgmma.fence": "nothing",
    "fence.proxy.async": "nothing",
    "bar.warp": "warp_sync",
    "barrier": "bar",
    "cvta.to.global": "mov",
    "cvta.global": "mov",
    "red": "atom",
    "exit": "ret",
}
_WITHOUT_RESULT = {"st", "red", "stmatrix", "cp", "bra", "bar", "barrier"}
# Hints, and shapes that follow from the number of operands.
_WITHOUT_EFFECT = re.compile(
    r"sync|aligned|uni|global|param|volatile|relaxed|acquire|release|acq_rel|gpu|cta|sys|c[agsv]|w[bt]"
    r"|L1::\w+|L2::\d+B|v[248]|x[124]|m8n8|m16n8k(4|8|16)|m64n\d+k(8|16)|row|col|full|wrap|noftz"
)
_SYNONYMS = {"shared::cta": "shared", "NaN": "keeps_nan"}
_COMPARISON_SYNONYMS = {"lo": "lt", "ls": "le", "hi": "gt", "hs": "ge", "nan": "unordered"}
_SPECIAL_REGISTERS = {f"%{name.replace('_', '.')}": number for name, number in _SPECIALS.items()}
_SPECIAL_REGISTERS |= {"%tid.x": _SPECIALS["tid"], "%ntid.x": _SPECIALS["ntid"], "_": _SPECIALS["sink"]}

_ENTRY = re.compile(r"\.entry \w+\((.*?)\)[^{]*{(.*?)\n}\s*(?:\.file|\.section|\Z)", re.DOTALL)
_PARAMETER = re.compile(r"\.param \.[a-z](\d+) [^,]*?(\w+)\s*(?:,|$)")
_LOCATION_LABEL_OR_STATEMENT = re.compile(r"[\s{}]*(?:(\.loc\b[^\n]*)|([\w$]+):(?!:)|([^;]+);)")
_GUARD_OPCODE_OPERANDS = re.compile(r"^(?:@(!?)(\S+) )?([\w.:]+) ?(.*)")
_ADDRESS_OFFSET = re.compile(r"\[[^\]+]*\+?([^\]]*?) ?\]")

Operand = str | int  # a register's name, or a literal's bits


class UnsupportedError(NotImplementedError):
    """The PTX holds something that is not modelled."""


class Statement(NamedTuple):
    """An instruction as it was written, and the `file.py:line` that it was compiled from."""

    place: str
    text: str

    def __str__(self) -> str:
        return f"{self.place}: {self.text[:120]}"


@dataclass(frozen=True)
class Program:
    code: NDArray[np.int32]  # a row for each instruction
    operands: NDArray[np.int32]  # the registers of all instructions, end to end
    constants: NDArray[np.uint64]  # the first registers' values, with zeros for the parameters
    parameters: dict[int, int]  # each one's register and size in bytes, in order
    registers: int
    statements: list[Statement]


@dataclass
class _Instruction:
    """The fields of `Instruction` in numbers.h, in order."""

    op: int
    mode: int = 0
    inner: int = 0
    kind: int = 0
    bits: int = 32
    source_kind: int = 0
    source_bits: int = 32
    flags: int = 0
    guard: int = -1
    outputs: int = 0
    inputs: int = 0
    operands: int = 0
    number: int = 0
    second_offset: int = 0

    def has(self, flag: str) -> bool:
        return bool(self.flags >> _FLAGS[flag] & 1)

    def set(self, flag: str) -> None:
        self.flags |= 1 << _FLAGS[flag]


def decode(ptx: str) -> Program:
    ptx = re.sub(r"//.*", "", ptx)
    files = {number: Path(path).name for number, path in re.findall(r'\.file\s+(\d+)\s+"(.*?)"', ptx)}
    ((header, body),) = _ENTRY.findall(ptx)
    decoder = _Decoder({name: int(bits) // 8 for bits, name in _PARAMETER.findall(header)})
    place = "?"
    for location, label, statement in _LOCATION_LABEL_OR_STATEMENT.findall(body + "\nret;"):
        text = " ".join(statement.split())
        if location:
            _, file, line = location.split()[:3]
            place = f"{files[file]}:{line}"
        elif label:
            decoder.labels[label] = len(decoder.code)
        elif text.startswith(".reg"):
            decoder.declared.update(re.findall(r"[ ,]([%\w]+)", text))
        elif not text.startswith(".pragma"):
            try:
                decoder.add(Statement(place, text))
            except UnsupportedError as error:
                raise UnsupportedError(f"{place}: {error} is not modelled, in `{text}`") from None
    return decoder.link()


@dataclass
class _Decoder:
    parameters: dict[str, int]  # each one's size in bytes
    declared: set[str] = field(default_factory=set)  # registers, and the prefixes of numbered ones
    labels: dict[str, int] = field(default_factory=dict)
    code: list[_Instruction] = field(default_factory=list)
    statements: list[Statement] = field(default_factory=list)
    operands: list[Operand] = field(default_factory=list)

    def add(self, statement: Statement) -> None:
        ((negated, guard, opcode, rest),) = _GUARD_OPCODE_OPERANDS.findall(statement.text)
        groups = _operand_groups(rest)
        name, modifiers = _split_opcode(opcode, groups)
        instruction = _with_modifiers(name, modifiers)

        if name in ("copy_wait", "wgmma_wait"):
            instruction.number = int(rest)
            groups = []
        elif name == "bra":
            groups = []  # `link` finds the target
        elif name == "bar" and rest != "0":
            raise UnsupportedError("a named barrier")
        elif name == "wgmma" and len(groups[1]) == 1:
            instruction.set("a_in_shared")
        if groups and opcode.partition(".")[0] not in _WITHOUT_RESULT:
            instruction.outputs = len(groups[0])
        if name == "setp" and instruction.outputs != 1 + instruction.has("pair"):
            raise UnsupportedError("a comparison's complement")

        words = [word for group in groups for word in group]
        if offsets := [int(offset or "0", 0) for offset in _ADDRESS_OFFSET.findall(rest)]:
            if name == "mov" and any(offsets):
                raise UnsupportedError("a part of a parameter")
            instruction.number = offsets[0]
            instruction.second_offset = offsets[-1]
            words = [word.partition("+")[0] for word in words]

        if negated:
            instruction.set("negated_guard")
        if guard:
            instruction.guard = len(self.operands)
            self.operands.append(self._operand(guard, instruction))
        instruction.inputs = len(words) - instruction.outputs
        instruction.operands = len(self.operands)
        self.operands += [self._operand(word, instruction) for word in words]
        self.code.append(instruction)
        self.statements.append(statement)

    def _operand(self, text: str, instruction: _Instruction) -> Operand:
        is_declared = text in self.declared or text.rstrip("0123456789") in self.declared
        if is_declared or text in _SPECIAL_REGISTERS or text in self.parameters:
            return text
        if text == "global_smem":
            return _SHARED_START
        if re.fullmatch(r"0[fFdD][0-9a-fA-F]{8,16}", text):  # a float's bits
            return int(text[2:], 16)
        if re.fullmatch(r"-?(0|[1-9]\d*|0[xX][0-9a-fA-F]+)U?", text):
            return int(text.removesuffix("U"), 0) % 2**64
        if re.fullmatch(r"-?\d+\.\d*", text) and (instruction.kind, instruction.bits) == (
            _KINDS["float"],
            32,
        ):
            return int.from_bytes(struct.pack("<f", float(text)), "little")
        raise UnsupportedError(f"the operand {text}")

    def link(self) -> Program:
        """Numbers the registers and resolves the branches. Parameters and literals become registers too."""
        literals = [*dict.fromkeys(operand for operand in self.operands if isinstance(operand, int))]
        named = [operand for operand in self.operands if operand not in _SPECIAL_REGISTERS]
        in_order = dict.fromkeys([*self.parameters, *literals, *named])
        numbers = {operand: number for number, operand in enumerate(in_order, len(_SPECIALS))}
        numbers |= _SPECIAL_REGISTERS
        operands = [numbers[operand] for operand in self.operands]
        for instruction, statement in zip(self.code, self.statements, strict=True):
            if instruction.guard >= 0:
                instruction.guard = operands[instruction.guard]
            if instruction.op == _OPS["bra"]:
                instruction.number = self.labels[statement.text.split()[-1]]
        return Program(
            code=np.array([[*vars(instruction).values()] for instruction in self.code], np.int32),
            operands=np.array(operands, np.int32),
            constants=np.array([0] * (len(_SPECIALS) + len(self.parameters)) + literals, np.uint64),
            parameters={numbers[name]: size for name, size in self.parameters.items()},
            registers=len(_SPECIALS) + len(in_order),
            statements=self.statements,
        )


def _operand_groups(text: str) -> list[list[str]]:
    """Splits operands, keeping vectors together: "{a, b}, [c + 4]" gives [["a", "b"], ["c+4"]]."""
    groups = re.findall(r"{.*?}|[^,\s][^,]*", text.replace(" + ", "+"))
    return [re.findall(r"[^\s,|{}\[\]]+", group) for group in groups]


def _split_opcode(opcode: str, groups: list[list[str]]) -> tuple[str, list[str]]:
    """Returns the name of the `Op` and its modifiers: "cp.async.cg" gives "copy" and ["cg"]."""
    renamed = (prefix for prefix in _RENAMED if f"{opcode}.".startswith(f"{prefix}."))
    prefix = next(renamed, opcode.partition(".")[0])
    name = _RENAMED.get(prefix, prefix)
    modifiers = opcode.removeprefix(prefix).split(".")[1:]
    if name == "ld" and "param" in modifiers:
        name = "mov"
    elif name == "mov" and len(groups[0]) > 1:
        name = "unpack"
    elif name == "mov" and len(groups[1]) > 1:
        name = "pack"
    if name not in _OPS:
        raise UnsupportedError("the instruction")
    return name, modifiers


def _with_modifiers(name: str, modifiers: list[str]) -> _Instruction:
    instruction = _Instruction(_OPS[name])
    types = []
    for word in modifiers:
        word = _SYNONYMS.get(word, word)
        if name == "setp":
            word = _COMPARISON_SYNONYMS.get(word, word)
        if match := re.fullmatch(r"(b|u|s|f|bf|tf)(8|16|32|64)(x2)?", word):
            kind, bits, is_pair = match.groups()
            types.append((_KINDS[_KIND_NAMES[kind]], int(bits)))
            if word in ("f16x2", "bf16x2"):
                instruction.set("pair")
            elif is_pair:
                raise UnsupportedError(f"the type .{word}")
        elif word == "pred":
            types.append((_KINDS["unsigned"], 1))
        elif word in _MODES:
            instruction.mode = _MODES[word]
        elif word in _FLAGS:
            instruction.set(word)
        elif word in _OPS and name in ("atom", "redux", "setp"):
            instruction.inner = _OPS[word]
        elif not _WITHOUT_EFFECT.fullmatch(word):
            raise UnsupportedError(f"the modifier .{word}")
    if types:  # the result's comes first, and then the source's if that differs
        instruction.kind, instruction.bits = types[0]
        instruction.source_kind, instruction.source_bits = types[:2][-1]

    is_float = instruction.kind >= _KINDS["float"]
    if name in ("mma", "wgmma") and not (is_float and instruction.bits == 32):
        raise UnsupportedError("a product that does not sum in float32")
    if ("relu" if is_float else "sat") in modifiers:
        raise UnsupportedError("this kind of clamping")
    if name in ("ld", "st", "atom") and not any(word.startswith(("global", "shared")) for word in modifiers):
        raise UnsupportedError("a generic address")
    return instruction
