"""The device and the number formats that kernels are built for."""

from dataclasses import dataclass, field, replace

import torch

from moeserve_kernels.tuning.lookup import Tuning


@dataclass(frozen=True)
class Target:
    """On the meta device it describes a card that is not there, so that choices can be previewed."""

    device: torch.device
    dtype: torch.dtype = torch.bfloat16  # of activations
    capability: int = 0  # 90 for Hopper, 0 for a CPU
    num_sms: int = 1
    quantize_activations: bool = True
    deterministic: bool = False  # a row's result may not depend on the rows beside it
    portable: bool = False  # only kernels that every supported GPU can run
    widen_weights: bool = True  # a CPU has room for quantised weights at 16 bits or more
    tuning: Tuning = field(default_factory=Tuning, compare=False)

    @classmethod
    def detect(cls, device: torch.device | str, dtype: torch.dtype = torch.bfloat16) -> "Target":
        device = torch.device(device)
        if device.type != "cuda":
            return cls(device, dtype)
        card = torch.cuda.get_device_properties(device)
        capability = 10 * card.major + card.minor
        return cls(device, dtype, capability, card.multi_processor_count, tuning=Tuning(card.name))

    @property
    def is_gpu(self) -> bool:
        return self.capability > 0

    @property
    def runs_hopper_kernels(self) -> bool:
        return self.capability == 90 and not self.portable

    @property
    def fits_large_tiles(self) -> bool:
        """Hopper and data-centre Blackwell have over twice the shared memory of Ada and the RTX cards."""
        return 90 <= self.capability < 120

    @property
    def shared_memory(self) -> int:
        """Bytes that one block may use."""
        return (227 if self.fits_large_tiles else 99) * 1024

    def exact(self) -> "Target":
        """The same device in float32 with unquantised activations: what errors are measured against."""
        return replace(self, dtype=torch.float32, quantize_activations=False)
