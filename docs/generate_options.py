"""Write ``options.md`` from the declarations that check arguments, flags and config files."""

import inspect
from pathlib import Path

import canter
from canter.config.config import Config
from canter.config.registry import NAMES, algorithm_class
from canter.config.rewards import REWARDS
from canter.core.options import CONTINUOUS_ACTIONS, Declared, declared
from canter.parts import Reward
from canter.run.changes import FREE

PAGE = Path(__file__).with_name("options.md")
INTRODUCTION = """\
<!-- Written by `python docs/generate_options.py`. To change it, edit the dataclasses. -->

# Settings and options

A **setting** belongs to the run, and is an argument of `canter.train`. An **option** belongs to the
algorithm, as in `canter.PPO(lr=1e-3)`. Each is also a [flag](training.md#the-command-line) and a
key of a [config file](runs.md#config-files). The defaults here hold where no
[preset](training.md#names-presets-and-objects) applies: `canter train ppo Hopper-v5 --help` shows a
preset's.

## Run settings

`train` also takes [`out` and `if_exists`](runs.md). Those marked † may change on resume.
"""
WORDS = {bool: "bool", int: "int", float: "float", str: "str", canter.Linear: "schedule"}
CONTAINERS = {"tuple": "list", "dict": "dict", "Callable": "factory"}


def takes(item: Declared) -> str:
    """Its types, choices and range."""
    words = [f"`{choice}`" for choice in item.choices]
    for kind in item.alternatives:
        if word := WORDS.get(kind) or CONTAINERS.get(getattr(kind, "__name__", "")):
            words.append(word)
    if words and type(None) in item.alternatives:
        words.append("`None`")
    option = item.option
    bounds = {"≥": option.low, ">": option.above, "≤": option.high}
    limits = [f"{sign}&nbsp;{x:,}" for sign, x in bounds.items() if x is not None and x < 2**62]
    return "; ".join(filter(None, [", ".join(words), ", ".join(limits)]))


def default(item: Declared) -> str:
    return f'`"{item.default}"`' if isinstance(item.default, str) else f"`{item.default}`"


def meaning(item: Declared) -> str:
    needs = item.option.needs
    if needs is None:
        return item.option.help
    if needs.startswith("no "):
        return f"{item.option.help} Only without `{needs.removeprefix('no ')}`."
    return f"{item.option.help} Only with {needs if needs == CONTINUOUS_ACTIONS else f'`{needs}`'}."


def table(kind: str, items: list[Declared], marked: tuple[str, ...] = ()) -> str:
    rows = [f"| {kind} | default | takes | meaning |", "|---|---|---|---|"]
    for item in items:
        name = f"`{item.name}`{'&nbsp;†' * (item.name in marked)}"
        rows.append(f"| {name} | {default(item)} | {takes(item)} | {meaning(item)} |")
    return "\n".join(rows) + "\n"


def section(title: str, lead: str, items: dict[str, Declared], base: dict[str, Declared]) -> str:
    """Gives in full what ``base`` lacks or words otherwise, and of the rest only new defaults."""
    own, changed = [], []
    for name, item in items.items():
        inherited = base.get(name)
        if inherited is None or (inherited.type, inherited.option) != (item.type, item.option):
            own.append(item)
        elif inherited.default != item.default:
            changed.append(f"`{name}={default(item)[1:]}")
    lead += f", with {', '.join(changed)}" if changed else ""
    return f"{title}\n\n{lead}{', and:' if own else '.'}\n" + (
        f"\n{table('option', own)}" if own else ""
    )


def page() -> str:
    settings = declared(Config)
    # What says which experiment this is comes before how it is evaluated and logged.
    first = ("algorithm", "env", "steps", *inspect.get_annotations(Config))
    ordered = [settings[name] for name in dict.fromkeys((*first, *settings))]
    parts = [INTRODUCTION, table("setting", ordered, FREE)]

    classes = {name: algorithm_class(name) for name in NAMES}
    everywhere = next(c for c in canter.PPO.__mro__ if issubclass(canter.BC, c))
    parts += ["## Every algorithm\n", table("option", list(declared(everywhere).values()))]
    for family in dict.fromkeys(cls.family for cls in classes.values()):
        members = {name: cls for name, cls in classes.items() if cls.family == family}
        shared = next(c for c in next(iter(members.values())).__mro__ if "family" in vars(c))
        title = f"{family.replace('_', '-').capitalize()} algorithms"
        lead = "They take [the options of every algorithm](#every-algorithm)"
        parts.append(section(f"## {title}", lead, declared(shared), declared(everywhere)))
        bases = {f"[the options of {title.lower()}](#{title.lower().replace(' ', '-')})": shared}
        for name, cls in members.items():
            # Told as a change to the nearest one above it that has no option which this one lacks.
            fitting = [x for x in bases.items() if declared(x[1]).keys() <= declared(cls).keys()]
            link, base = max(fitting, key=lambda x: len(declared(x[1])) * issubclass(cls, x[1]))
            summary = " ".join(inspect.getdoc(cls).split("\n\n")[0].replace("``", "`").split())
            lead = f'`"{name}"`. {summary} It takes {link}'
            parts.append(section(f"### {cls.__name__}", lead, declared(cls), declared(base)))
            bases[f"[the options of {cls.__name__}](#{cls.__name__.lower()})"] = cls
    parts += ["## Learned rewards\n", table("option", list(declared(Reward).values()))]
    for name, own in REWARDS.items():
        cls = getattr(canter, own)
        lead = f'`"{name}"`. {inspect.getdoc(cls)} It takes [those options](#learned-rewards)'
        parts.append(section(f"### {own}", lead, declared(cls), declared(Reward)))
    return "\n".join(parts)


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
