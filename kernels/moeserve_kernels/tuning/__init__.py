"""Finds the fastest tiles for a model's experts on one card, and keeps them in tables."""
