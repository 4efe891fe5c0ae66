"""``canter export``."""

from canter.cli.flags import CommandLine, print_help
from canter.cli.policies import OPENING_FLAGS, open_policy

USAGE = "canter export FOLDER_OR_POLICY_FILE OUT.onnx|OUT.pt2 [flags]"


def export_command(arguments: list[str]) -> int:
    line = CommandLine.split(arguments, OPENING_FLAGS)
    if line.wants_help:
        closing = (
            "Writes the greedy policy as ONNX or torch.export, once it gives the same actions."
        )
        return print_help(USAGE, {"the policy": OPENING_FLAGS}, closing)
    line.expect(2, 2, USAGE)
    (opening,) = line.read(OPENING_FLAGS)
    source, out = line.words
    policy, _ = open_policy(source, **opening)

    from canter.policies.export import export_policy

    signature = export_policy(policy, out)
    print(f"wrote {out}, which gives the policy's actions")
    for side, leaves in (("input", signature.inputs), ("output", signature.outputs)):
        for name, leaf in leaves.items():
            print(f"  {side:7}{name}: {leaf.dtype} [{', '.join(map(str, ('batch', *leaf.shape)))}]")
    return 0
