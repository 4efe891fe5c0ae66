"""Recording a step as a graph, and proving that the graph replays it."""
