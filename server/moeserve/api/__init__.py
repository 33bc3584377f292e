"""The API process and its wire formats. Each protocol is a thin adapter over the frontend."""
