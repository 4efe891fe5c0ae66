"""What a learner can learn from beside the env's reward."""
