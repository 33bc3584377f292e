"""From a caller's request to token ids: limits, validation and preparation."""
