"""The text of the header and of the source."""

import re
import textwrap
import zlib
from collections.abc import Iterable, Iterator

from canter.core.specs import EnvSpec
from canter.engine.native.c99.arrays import scratch_name
from canter.policies.export.c.interface import Parameter, quoted
from canter.policies.export.c.translation import Step

MARK = "written by Canter"
"""Near the top of the header, by which a later export knows that it may replace it."""
_WIDTH = 100
_ROLES = {
    "obs": "The observation",
    "action_mask": "Nonzero for each legal choice, of which there must be one",
    "reward": "What the env paid for the last action, and 0 at an episode's first step",
    "action": "Receives the action",
}


def prototype(step: Step, reentrant: bool = False) -> str:
    context = [f"{step.prefix}_context *context"] * reentrant
    declarations = ", ".join(context + [each.declaration for each in step.arguments])
    return f"void {step.prefix}_act{'_r' * reentrant}({declarations})"


def sizes(step: Step) -> str:
    constant = step.function.constant_bytes
    return f"{constant:,} bytes of constants, and a context of {step.context_bytes:,} bytes"


def files_of(step: Step, spec: EnvSpec, header_name: str) -> tuple[str, str]:
    """The header and the source. Each holds a stamp, so that a stale pair does not compile."""
    declarations = [*_declarations(step, spec)]
    macro = f"CANTER_{step.prefix.upper()}_H"
    stamp = f"0x{zlib.crc32(' '.join(declarations).encode()):08x}u"
    guard = f"#ifndef {macro}\n#define {macro} {stamp}"
    header = _joined([_overview(step), guard, *declarations, "#endif"])
    # No escape works inside an #include.
    is_plain = re.fullmatch(r"[\w .+=,@()-]+", header_name, re.ASCII)
    return header, _joined(
        [
            f"/* A policy, {MARK}. Its header says how to call it. */",
            f'#include "{header_name}"' if is_plain else header,
            "#include <math.h>",
            f'#if {macro} != {stamp}\n#error "the header comes from another export"\n#endif',
            *(each.replace("$", f"{step.prefix}_") for each in step.function.definitions),
            *_functions(step),
        ]
    )


def _joined(paragraphs: Iterable[str]) -> str:
    return "\n\n".join(each.rstrip("\n") for each in paragraphs) + "\n"


def _comment(*paragraphs: str) -> str:
    """A paragraph that begins with a space is an item of a list."""
    lines: list[str] = []
    for text in filter(None, paragraphs):
        indent = "      " * text.startswith(" ")
        lines += textwrap.wrap(
            text,
            _WIDTH - 6,
            subsequent_indent=indent,
            break_long_words=False,
            break_on_hyphens=False,
        )
    return "/* " + "\n * ".join(lines) + " */"


def _overview(step: Step) -> str:
    return _comment(
        f"A greedy policy, {MARK}. It is C99 in float32, allocates nothing, and needs "
        "only libm. Normalisation, masks and action scaling are inside.",
        f"It takes {sizes(step)}.",
    )


def _declarations(step: Step, spec: EnvSpec) -> Iterator[str]:
    name, arrays = step.prefix, [x for x in step.arguments if x.role != "reward"]
    yield "#include <stdint.h>"
    counts = [(x.name, x.size) for x in arrays] + [("state", step.state_size)]
    macros = [f"#define {f'{name}_{each}_size'.upper()} {count}" for each, count in counts]
    yield "\n".join(["/* How many elements each array has. */", *macros])
    yield '#ifdef __cplusplus\nextern "C" {\n#endif'
    unread = [quoted(x.path) for x in step.parameters if x.role == "obs" and x not in arrays]
    remembers = f"The policy has a state: call {name}_reset before each episode. "
    act = _comment(
        "One step. Arrays are row-major, in the env's own units, and must not overlap.",
        *(f"  {_described(each, spec)}" for each in step.arguments),
        f"The actor does not read {', '.join(unread)}." if unread else "",
        f"{remembers * bool(step.state_size)}It uses one static context, so it is not re-entrant.",
    )
    yield f"{act}\n{prototype(step)};"
    idle = " This policy has no state, so it does nothing." * (not step.state_size)
    yield f"/* Begins an episode.{idle} */\nvoid {name}_reset(void);"
    members = [f"{kind} {scratch_name(kind)}[{n}];" for kind, n in step.function.scratch.items()]
    members += [f"float state[{step.state_size}];"] * bool(step.state_size)
    about = "Scratch memory, and the state, which is zero before an episode."
    about = about if step.state_size else "Scratch memory, which need not be initialised."
    yield f"/* {about} */\n" + _braced(
        "typedef struct", members or ["char unused;"], f" {name}_context;"
    )
    yield (
        "/* The same two, re-entrant: calls with different contexts may run at once. */\n"
        f"{prototype(step, True)};\nvoid {name}_reset_r({name}_context *context);"
    )
    yield "#ifdef __cplusplus\n}\n#endif"


def _described(parameter: Parameter, spec: EnvSpec) -> str:
    shape = "".join(f"[{size}]" for size in parameter.space.shape) or "[1]"
    head = parameter.name + shape * (parameter.role != "reward")
    if parameter.role not in ("obs", "action"):
        return f"{head}: {_ROLES[parameter.role]}."
    part = f"'s {quoted(parameter.path)}" * bool(parameter.path)
    more = ", as UTF-8 and then zeros" * parameter.space.is_text
    if (frames := parameter.space.frames) > 1:
        more = f": the last {frames}, oldest first, with an episode's first repeated at its start"
    if spec.told_agents and parameter.space is spec.obs.leaves[-1]:
        more = f", a place among {', '.join(map(quoted, spec.told_agents))}"
    return f"{head}: {_ROLES[parameter.role]}{part}, {parameter.space}{more}."


def _braced(head: str, lines: Iterable[str], end: str = "") -> str:
    return "\n".join([f"{head} {{", *(f"  {line}" for line in lines), "}" + end])


def _functions(step: Step) -> Iterator[str]:
    name, size, function = step.prefix, step.state_size, step.function
    members = [(kind, scratch_name(kind)) for kind in function.scratch]
    members += [("float", "state")] * bool(size)
    start = [f"{kind} *const {each} = context->{each};" for kind, each in members]
    body = [line.replace("$", f"{name}_") for line in function.body]
    yield _braced(prototype(step, True), (start or ["(void)context;"]) + body)
    clear = f"for (int32_t i = 0; i < {size}; ++i) context->state[i] = 0.0f;"
    head = f"void {name}_reset_r({name}_context *context)"
    yield _braced(head, [clear if size else "(void)context;"])
    yield f"static {name}_context {name}_shared;"
    passed = ", ".join([f"&{name}_shared", *(each.name for each in step.arguments)])
    yield _braced(prototype(step), [f"{name}_act_r({passed});"])
    yield _braced(f"void {name}_reset(void)", [f"{name}_reset_r(&{name}_shared);"])
