"""The gRPC stubs, which protos/generate writes."""
