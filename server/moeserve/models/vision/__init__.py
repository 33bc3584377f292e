"""Vision towers: from an image's pixels to the embeddings of its tokens."""
