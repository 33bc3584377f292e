"""The gRPC services: adapters between protobuf messages and the frontend."""
