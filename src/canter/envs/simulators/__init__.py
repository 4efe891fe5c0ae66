"""Robot simulators as they come: mjlab, Isaac Lab, ManiSkill and MuJoCo Playground."""
