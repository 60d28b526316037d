"""A model's recipe, the inputs that it implies, and how a model is stored."""
