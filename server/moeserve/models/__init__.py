"""One file for each family of models: the maths, over shared layers."""
