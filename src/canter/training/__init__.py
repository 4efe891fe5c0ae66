"""The collector, the evaluator and the three trainers."""
