"""From token ids to a reply's events."""
