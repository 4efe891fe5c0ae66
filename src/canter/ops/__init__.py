"""Pure, shape-annotated maths. Legend: T time, N envs, B batch, A action dimensions."""
