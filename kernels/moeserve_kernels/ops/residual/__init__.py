"""The work between sublayers: norms, gates, hyper-connections and n-gram embeddings."""
