"""`precast serve`: a model behind the Open Inference HTTP protocol, on Ray Serve. docs/serving.md describes it."""
