"""``canter export``."""

from pathlib import Path

from canter.cli.flags import flag, parse
from canter.cli.policies import OPENING_FLAGS
from canter.core.errors import UsageError

USAGE = "canter export FOLDER_OR_POLICY_FILE OUT.onnx|OUT.pt2|OUT.c [flags]"
_FLAGS = flag("agent", str, "In a game, whose policy. By default, one file for each policy.")


def export_command(arguments: list[str]) -> int:
    closing = "Writes the greedy policy as ONNX, torch.export or C, once it gives the same actions."
    line = parse(arguments, USAGE, (2, 2), {"the policy": {**OPENING_FLAGS, **_FLAGS}}, closing)
    opening, own = line.read(OPENING_FLAGS, _FLAGS)
    source, out = line.words

    from canter.analysis.phrases import printable
    from canter.multiagent.policy import MultiAgentPolicy
    from canter.policies.export.exporting import export_policy
    from canter.run.loading import load_trusting

    policy = load_trusting(source, **opening)
    if several := isinstance(policy, MultiAgentPolicy):
        files = policy.export_files(out, own.get("agent"))
    elif own:
        raise UsageError(f"{source} is the policy of one agent. Leave --agent out.")
    for file, each in files.items() if several else [(out, policy)]:
        export = export_policy(each, file)
        roles = [role for role in policy.roles if role.player is each] if several else []
        whose = "".join(f" for {printable(', '.join(role.agents))}" for role in roles)
        beside = "".join(f", with {x.name}" for x in export.files if x != Path(file))
        print(f"wrote {file}{beside}, which gives the policy's actions{whose}")
        for each_line in export.usage:
            print(f"  {each_line}")
    return 0
