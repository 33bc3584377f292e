"""Draft heads of the families with hyper-connections."""
