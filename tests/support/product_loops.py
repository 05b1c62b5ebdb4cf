"""Reads the loops around Hopper's tensor-core instructions, which run on while the program does."""

import re
from collections import Counter


def main_loops(sass):
    """The opcodes of each innermost loop that holds a product."""
    code = [
        (int(address, 16), opcode, operands)
        for address, opcode, operands in re.findall(r"/\*([0-9a-f]{4,})\*/\s+(?:@\S+\s+)?([A-Z]\w*)([^;]*);", sass)
    ]
    end = max(address for address, opcode, _ in code if opcode == "EXIT")  # what follows it only waits, and jumps back
    loops = []
    for address, opcode, operands in code:
        target = re.search(r"0x([0-9a-f]+)", operands)
        if opcode == "BRA" and target and int(target[1], 16) < address < end:
            loops.append(range(int(target[1], 16), address + 1))
    loops = [loop for loop in loops if any(address in loop and opcode == "HGMMA" for address, opcode, _ in code)]
    innermost = [loop for loop in loops if not any(other != loop and other[-1] in loop for other in loops)]
    return [[opcode for address, opcode, _ in code if address in loop] for loop in innermost]


def overwritten_buffers(ttgir):
    """The shared-memory buffers in which a loop's copy can land while a pending product reads them.

    A loop's prologue fills some slots of a buffer, and from then on each turn's copy goes that many slots ahead of the
    one that the turn reads. With a product of `age` turns ago still pending, that takes `ahead + age + 1` slots.
    """
    slots, buffer_of, ahead, found = {}, {}, Counter(), set()
    bodies = []  # for each open loop: its indentation, and its products, waits and copies in order
    for line in ttgir.splitlines():
        indentation = len(line) - len(line.lstrip())
        result, _, rest = line.strip().partition(" = ") if line.lstrip().startswith("%") else ("", "", line.strip())
        operation, values = rest.partition(" ")[0], re.findall(r"%[\w.]+", rest)
        buffers = [buffer_of[value] for value in values if value in buffer_of]
        event = None
        if operation == "scf.for":
            bodies.append((indentation, []))
        elif bodies and indentation == bodies[-1][0] and operation == "}":
            found |= _overwritten(bodies.pop()[1], slots, ahead)
        elif operation == "ttg.local_alloc" and (shape := re.search(r"memdesc<(\d+)x\d+x\d+x\w+,.*mutable", rest)):
            buffer_of[result] = name = f"{result} ({len(slots)})"  # names repeat in different branches
            slots[name] = int(shape[1]), len(bodies)
        elif operation.startswith("ttg.memdesc_") and buffers:
            buffer_of[result] = buffers[0]
        elif operation.endswith("copy_global_to_local") and buffers:
            if len(bodies) == slots[buffers[0]][1]:
                ahead[buffers[0]] += 1
            else:
                event = "copy", buffers[0]
        elif operation == "ttng.warp_group_dot" and "isAsync = true" in rest:
            event = "product", buffers
        elif operation == "ttng.warp_group_dot_wait":
            event = "wait", int(re.search(r"pendings = (\d+)", rest)[1])
        else:
            buffer_of.pop(result, None)
        if event and bodies:
            bodies[-1][1].append(event)
    return sorted(found)


def _overwritten(events, slots, ahead):
    pending, found = [], set()
    for turn in range(3):
        for kind, what in events:
            if kind == "product":
                pending.append((turn, what))
            elif kind == "wait":
                pending = pending[-what:] if what else []
            elif any(what in read and ahead[what] + turn - then >= slots[what][0] for then, read in pending):
                found.add(what)
    return found
