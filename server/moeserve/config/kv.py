"""Where the cache goes beyond the GPU: to host memory, to other workers, and as events to routers."""

from ipaddress import ip_address, ip_network
from typing import Annotated, Any, Literal

import msgspec

from moeserve.config.section import Positive, Section, flag

GIB = 2**30
HOST_CONNECTORS = ("OffloadingConnector", "SimpleCPUOffloadConnector")
SIMPLE_CONNECTOR_BYTES = 8 * GIB


class ConnectorOptions(msgspec.Struct, frozen=True):
    """The keys of `kv_connector_extra_config` that mean something here. The rest tune vLLM's copies."""

    cpu_bytes_to_use: Annotated[float, msgspec.Meta(gt=0)] | None = None
    cpu_bytes_to_use_per_rank: Annotated[float, msgspec.Meta(gt=0)] | None = None
    connectors: tuple["Connector", ...] = ()


class Connector(Section, frozen=True):
    """vLLM's `--kv-transfer-config`."""

    kv_connector: str
    kv_role: Literal["kv_producer", "kv_consumer", "kv_both"] = "kv_both"
    kv_connector_extra_config: ConnectorOptions = ConnectorOptions()
    # These change nothing: a transfer that fails is always computed.
    engine_id: Any = None
    kv_buffer_device: Any = None
    kv_buffer_size: Any = None
    kv_ip: Any = None
    kv_port: Any = None
    kv_rank: Any = None
    kv_parallel_size: Any = None
    kv_load_failure_policy: Any = None
    enable_permute_local_kv: Any = None

    def __post_init__(self) -> None:
        name, options = self.kv_connector, self.kv_connector_extra_config
        if name not in (*HOST_CONNECTORS, "NixlConnector", "MultiConnector"):
            raise ValueError(
                f"the connector {name!r} is not supported: use NixlConnector to split prefill and decode, "
                "or --kv-offloading-size for a cache in host memory"
            )
        if name == "OffloadingConnector" and not (
            options.cpu_bytes_to_use or options.cpu_bytes_to_use_per_rank
        ):
            raise ValueError("OffloadingConnector needs cpu_bytes_to_use in kv_connector_extra_config")
        if name == "MultiConnector" and not options.connectors:
            raise ValueError("MultiConnector needs connectors in kv_connector_extra_config")

    def find(self, *names: str) -> "Connector | None":
        """This connector or one inside it, if it has one of these names."""
        inner = (each.find(*names) for each in self.kv_connector_extra_config.connectors)
        return self if self.kv_connector in names else next(filter(None, inner), None)


class EventSettings(Section, frozen=True):
    """vLLM's `--kv-events-config`."""

    enable_kv_cache_events: bool = False
    publisher: Literal["zmq", "null"] | None = None  # "null" leaves only the gRPC stream
    endpoint: str = "tcp://*:5557"
    replay_endpoint: str | None = None
    topic: str = ""
    buffer_steps: Positive = 10_000
    hwm: Annotated[int, msgspec.Meta(ge=0, lt=2**31)] = 100_000
    max_queue_size: Any = None  # there is no queue before the socket's


class KvSettings(Section, frozen=True):
    kv_offloading_size: Annotated[
        float, flag("GiB of host memory for evicted cache, for each data-parallel rank", ge=0, le=2**20)
    ] = 0
    kv_transfer_config: Annotated[
        Connector | None, flag("JSON that makes this a prefill or decode worker")
    ] = None
    kv_transfer_host: Annotated[str, flag("the address at which other workers reach this one")] = "127.0.0.1"
    kv_transfer_port: Annotated[int, flag("the first port for that; 0 takes free ones", ge=0, le=65535)] = 0
    kv_transfer_peers: Annotated[
        tuple[str, ...], flag("the addresses or networks of workers on other hosts")
    ] = ()
    kv_events_config: Annotated[EventSettings | None, flag("JSON that publishes cache events to routers")] = (
        None
    )

    def __post_init__(self) -> None:
        has_remote_peers = False
        for peer in self.kv_transfer_peers:
            try:
                has_remote_peers |= not ip_network(peer, strict=False).is_loopback
            except ValueError:
                raise ValueError(
                    f"--kv-transfer-peers takes addresses and networks, such as 10.0.0.0/16, not {peer!r}"
                ) from None
        try:
            host = ip_address(self.kv_transfer_host)
        except ValueError:
            return  # a name, which is looked up at start-up
        lends = self.nixl and self.nixl.kv_role != "kv_consumer"
        if host.is_unspecified or (host.is_loopback and lends and has_remote_peers):
            raise ValueError(
                "--kv-transfer-host must be the one address at which other workers reach this one"
            )

    @property
    def nixl(self) -> Connector | None:
        return self.kv_transfer_config and self.kv_transfer_config.find("NixlConnector")

    @property
    def events(self) -> EventSettings | None:
        config = self.kv_events_config
        return config if config and config.enable_kv_cache_events else None

    def host_bytes(self, tensor_parallel_size: int) -> int:
        """For one rank. As in vLLM, sizes are totals over a tensor-parallel group."""
        connector = self.kv_transfer_config and self.kv_transfer_config.find(*HOST_CONNECTORS)
        if self.kv_offloading_size or not connector:
            return int(self.kv_offloading_size * GIB / tensor_parallel_size)
        options = connector.kv_connector_extra_config
        total = options.cpu_bytes_to_use or SIMPLE_CONNECTOR_BYTES
        return int(options.cpu_bytes_to_use_per_rank or total / tensor_parallel_size)
