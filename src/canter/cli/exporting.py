"""``canter export``."""

from canter.cli.flags import flag, parse
from canter.cli.policies import OPENING_FLAGS
from canter.core.errors import UsageError
from canter.core.spaces import MASK_KEY

USAGE = "canter export FOLDER_OR_POLICY_FILE OUT.onnx|OUT.pt2 [flags]"
_FLAGS = flag("agent", str, "In a game, whose policy. By default, one file for each policy.")


def export_command(arguments: list[str]) -> int:
    closing = "Writes the greedy policy as ONNX or torch.export, once it gives the same actions."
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
        signature = export_policy(each, file)
        roles = [role for role in policy.roles if role.player is each] if several else []
        whose = "".join(f" for {printable(', '.join(role.agents))}" for role in roles)
        print(f"wrote {file}, which gives the policy's actions{whose}")
        observed = list(signature.inputs)[: len(each.spec.obs.leaves)]
        seen = [observed[index] for index in each.network.encoding.chosen]
        hidden = [x for x in observed if x not in seen and not x.startswith(MASK_KEY)]
        for side, leaves in (("input", signature.inputs), ("output", signature.outputs)):
            for name, leaf in leaves.items():
                shape = ", ".join(map(str, ("batch", *leaf.shape)))
                note = ", which the actor does not see: pass zeros" * (name in hidden)
                print(f"  {side:7}{name}: {leaf.dtype} [{shape}]{note}")
    return 0
