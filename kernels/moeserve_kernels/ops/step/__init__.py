"""The work around the model in a step: batching, sampling and n-gram drafts."""
