"""A request's images: fetched, decoded, resized, and placed among the prompt's tokens."""
