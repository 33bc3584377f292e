"""A mixture of experts: routing, dispatch between ranks, and the experts' grouped GEMMs."""
