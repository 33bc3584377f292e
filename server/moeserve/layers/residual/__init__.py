"""Residual rules: how sublayers read from and write to the residual."""
