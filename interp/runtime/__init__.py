"""The runtime of jobs: the context, the budget, and local or Ray execution."""
