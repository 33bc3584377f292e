"""The GPUs that can be named."""

import re

from moeserve.engine.startup.footprint import Card, local_card
from moeserve.errors import StartupError

MIB = 2**20


CARDS = (
    Card("H100", 81_559 * MIB, 90, 132),
    Card("H200", 143_771 * MIB, 90, 132),
    Card("H20", 97_871 * MIB, 90, 78),
    Card("B200", 183_359 * MIB, 100, 148),
    Card("B300", 275_040 * MIB, 103, 148),
    Card("L40S", 46_068 * MIB, 89, 142),
    Card("L4", 23_034 * MIB, 89, 58),
    Card("RTX4090", 24_564 * MIB, 89, 128),
    Card("RTX5090", 32_607 * MIB, 120, 170),
    Card("RTXPRO6000", 97_887 * MIB, 120, 188),
)


def find_card(name: str | None) -> Card:
    """With no name: this machine's GPU, or else an H100."""
    if name is None and (card := local_card()):
        return card
    wanted = re.sub(r"NVIDIA|GEFORCE|[\s_-]", "", (name or "H100").upper())
    if known := next((card for card in CARDS if card.name == wanted), None):
        return known
    names = ", ".join(card.name for card in CARDS)
    raise StartupError(f"--gpu {name} is not known: take the nearest of {names}, and set --gpu-memory.")
