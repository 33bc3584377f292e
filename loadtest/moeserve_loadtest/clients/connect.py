"""Chooses the client for a endpoint."""

import contextlib
import resource

from moeserve_loadtest.clients.base import Client
from moeserve_loadtest.clients.http import HttpClient
from moeserve_loadtest.settings import Endpoint

MOST_OPEN_FILES = (1 << 20, 1 << 16, 10_240)  # macOS reports no hard limit, yet refuses the larger ones


def connect(endpoint: Endpoint) -> Client:
    _allow_many_sockets()
    if endpoint.grpc:
        from moeserve_loadtest.clients.grpc import GrpcClient  # slow to import

        return GrpcClient(endpoint)
    return HttpClient(endpoint)


def _allow_many_sockets() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    for wanted in MOST_OPEN_FILES:
        limit = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (max(limit, soft), hard))
            return
