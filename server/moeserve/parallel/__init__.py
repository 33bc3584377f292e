"""Groups of ranks, and how tokens travel to experts and back."""
