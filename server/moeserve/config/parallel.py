"""How the model is spread over ranks and nodes."""

from typing import Annotated, Literal

import msgspec

from moeserve.config.section import Positive, Section, flag

DispatchMode = Literal["auto", "high-throughput", "low-latency"]


class RebalanceSettings(Section, frozen=True):
    """vLLM's `--eplb-config`."""

    window_size: Positive = 1000  # the steps whose load decides
    step_interval: Positive = 3000
    num_redundant_experts: Annotated[int, msgspec.Meta(ge=0)] = 0  # in each layer


class ParallelSettings(Section, frozen=True):
    data_parallel_size: Annotated[int, flag("groups that each have their own requests", "-dp", ge=1)] = 1
    tensor_parallel_size: Annotated[int, flag("ranks in each such group", "-tp", "--tp-size", ge=1)] = 1
    enable_expert_parallel: Annotated[
        bool | None, flag("shard the experts over all ranks; by default, where the model needs it", "-ep")
    ] = None
    expert_dispatch: Annotated[DispatchMode, flag("force one way for tokens to reach experts")] = "auto"
    expert_placement: Annotated[str | None, flag("a file made by `moeserve place-experts`")] = None
    record_expert_load: Annotated[str | None, flag("a folder in which to record each expert's load")] = None
    record_expert_steps: Annotated[int, flag("also keep the routing of up to this many steps", ge=0)] = 0
    nnodes: Annotated[int, flag("machines that serve together", ge=1)] = 1
    node_rank: Annotated[int, flag("this machine's index; 0 serves the API", ge=0)] = 0
    data_parallel_hybrid_lb: Annotated[
        bool, flag("every node serves the API, for its own ranks, behind your load balancer", "-dph")
    ] = False
    master_addr: Annotated[str, flag("the address of node 0")] = "127.0.0.1"
    master_port: Annotated[int, flag("the port at which nodes meet", ge=1, le=65535)] = 29501
    disable_custom_all_reduce: Annotated[
        bool, flag("send everything by NCCL, and nothing through other GPUs' memory")
    ] = False
    enable_dbo: Annotated[
        bool | None,
        flag(
            "overlap one half of a long step's exchanges with the other's compute; by default, across nodes",
            "--enable-two-batch-overlap",
        ),
    ] = None
    dbo_prefill_token_threshold: Annotated[
        int, flag("the prompt tokens on one rank from which a step runs as two halves", ge=0)
    ] = 2048
    enable_eplb: Annotated[bool, flag("move experts between ranks while serving, to even their load")] = False
    eplb_config: Annotated[
        RebalanceSettings, flag("JSON: window_size, step_interval and num_redundant_experts")
    ] = RebalanceSettings()

    def __post_init__(self) -> None:
        if self.expert_placement is not None and not self.enable_expert_parallel:
            raise ValueError("--expert-placement needs --enable-expert-parallel")
        if self.record_expert_steps and self.record_expert_load is None:
            raise ValueError("--record-expert-steps needs --record-expert-load")
        if self.data_parallel_hybrid_lb and self.data_parallel_size % self.nnodes:
            raise ValueError("--data-parallel-hybrid-lb needs --nnodes to divide --data-parallel-size")

    @property
    def serves_api(self) -> bool:
        return self.node_rank == 0 or self.data_parallel_hybrid_lb

    @property
    def api_ranks(self) -> range:
        """The data-parallel ranks behind the API that this node's ranks answer to."""
        if not self.data_parallel_hybrid_lb:
            return range(self.data_parallel_size)
        count = self.data_parallel_size // self.nnodes
        return range(self.node_rank * count, (self.node_rank + 1) * count)

    @property
    def world_size(self) -> int:
        return self.data_parallel_size * self.tensor_parallel_size
