"""Measures any OpenAI-compatible server, and moeserve over gRPC."""
