"""How a graph is cut into stages and shared among ranks, and how a stage is run."""
