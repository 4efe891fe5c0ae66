"""``canter record``."""

from canter.cli.flags import flag, parse
from canter.cli.policies import ENV_FLAGS, OPENING_FLAGS, open_with_env
from canter.config.trainer_settings import MAX_STEPS

_USAGE = "canter record RUN_FOLDER OUT [flags], or canter record POLICY_FILE OUT --env ENV [flags]"
_FLAGS = {
    **flag("steps", int, "Record exactly this many transitions.", low=1),
    **flag("episodes", int, "Or this many whole episodes. With neither, 100.", low=1),
    **flag("deterministic", bool, "Act greedily. --no-deterministic samples or explores.", True),
    **flag("seed", int, "Chooses the episodes, none of which an evaluation plays.", 0, low=0),
    **flag("max_steps", int, "Cap on an episode.", MAX_STEPS, low=1),
    **flag("step_keys", tuple[str, ...], "Numbers in each step's info to keep as extras."),
}


def record_command(arguments: list[str]) -> int:
    sections = {"the policy": OPENING_FLAGS, "the env": ENV_FLAGS, "the episodes": _FLAGS}
    closing = "OUT is a new folder, which --data takes in train."
    line = parse(arguments, _USAGE, (2, 2), sections, closing)
    out = line.words[1]
    policy, env, settings = open_with_env(line, _FLAGS)

    from canter.run.record import record

    dataset = record(policy, **env, out=out, **settings)
    summary, returns = f"wrote {len(dataset):,} transitions to {out}", dataset.returns
    if count := len(returns):
        summary += (
            f": {count:,} whole episode{'s' * (count > 1)}, "
            f"return {returns.mean():.6g} ± {returns.std():.3g}"
        )
    print(summary)
    return 0
