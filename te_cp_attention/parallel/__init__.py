"""Context parallelism: the planner, and the executor that runs its plans."""
