"""Several agents: who controls which, and what each learner is given."""
