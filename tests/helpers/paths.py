"""Follows every path through a kernel's SASS, whatever the conditions of its branches."""

import collections
import functools
import re


@functools.cache
def split_guard(instruction):
    """Returns the predicate that guards the instruction, or None, and the rest of the instruction."""
    return re.fullmatch(r"(?:@(\S+) )?(.*)", instruction).groups()


def successors(code, at):
    """A call leads both to its routine and to the instruction after it, so a return leads nowhere."""
    guard, instruction = split_guard(code[at])
    assert not re.match("BRX|JM|CALL.ABS", instruction), f"cannot tell where {instruction} leads"
    if re.match(r"BRA\b|CALL", instruction):
        may_go_on = guard or "," in instruction or instruction.startswith("CALL")
        target = int(instruction.rpartition("0x")[2], 16) // 16
        return [target, at + 1] if may_go_on else [target]
    if re.match(r"EXIT|RET|BPT\.TRAP", instruction) and not guard:
        return []
    return [at + 1]


def reached_before(code, stops):
    """Returns the indices of the instructions that a thread can reach without passing any index in `stops`."""
    reached, pending = set(), [0]
    while pending:
        at = pending.pop()
        if at not in reached and at not in stops:
            reached.add(at)
            pending += successors(code, at)
    return reached


@functools.cache
def _results(instruction):
    """For each register that the instruction writes: the registers, and the offsets of constants, that it comes from.

    The low word is enough to know an address by, and a value that is loaded from memory is not followed.
    """
    found = re.fullmatch(r"(\S+) (?:U?P\w, )?(U?R)(\d+),(.*)", instruction)
    if not found or re.match(r"BAR|BRA|WARPSYNC", instruction):
        return {}
    operation, bank, first, operands = found.groups()
    width = 4 if ".128" in operation else 2 if re.search(r"\.64|WIDE|CS2R$", operation) else 1
    written = [f"{bank}{int(first) + at}" for at in range(width)]
    constants = [int(each, 16) for each in re.findall(r"c\[0x0\]\[(?:U?R\w+\+)?(0x\w+)\]", operands)]
    if re.match("U?LDC", operation):
        return {register: ([], [each + 4 * at for each in constants]) for at, register in enumerate(written)}
    results = dict.fromkeys(written, ([], []))
    if not operation.startswith(("LD", "ATOM")):
        results[written[0]] = re.findall(r"U?R\d+", operands), constants
    return results


def constants_in_addresses(code, reached, accesses):
    """Returns the offsets in constant bank 0 that the addresses of `accesses` are computed from, by `reached` code.

    A guarded write to a register is taken to happen, since what the register held before is nearly always unrelated.
    """
    predecessors = collections.defaultdict(list)
    for at in reached:
        for following in successors(code, at):
            predecessors[following].append(at)

    # Each of these is an instruction, and a register whose value just before it is needed.
    pending = [
        (at, register)
        for at in accesses
        for register in re.findall(r"U?R\d+", code[at].rpartition("[")[2].partition("]")[0])
    ]
    seen, constants = set(), set()
    while pending:
        at, register = needed = pending.pop()
        if needed in seen:
            continue
        seen.add(needed)
        for before in predecessors[at]:
            sources, offsets = _results(split_guard(code[before])[1]).get(register, ([register], []))
            pending += [(before, source) for source in sources]
            constants.update(offsets)
    return constants
