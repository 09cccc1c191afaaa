"""The chips of docs/chips.md, by NVIDIA's published figures."""

from typing import NamedTuple

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30


class Chip(NamedTuple):
    name: str
    capability: tuple[int, int]
    sm_count: int
    sm_shared_bytes: int
    sm_threads: int
    l2_bytes: int
    memory_bytes: int
    memory_kilohertz: int
    bus_bits: int
    is_integrated: bool = False
    allocation_unit: int = 2 * MIB

    @property
    def block_shared_bytes(self):
        """The most that a thread block may opt in to. The driver keeps 1 KiB beside it."""
        return self.sm_shared_bytes - KIB

    @property
    def is_hopper_or_later(self):
        """Those have clusters, tensor maps and programmatic launches."""
        return self.capability >= (9, 0)


CHIPS = {
    "H100": Chip("NVIDIA H100 80GB HBM3", (9, 0), 132, 228 * KIB, 2048, 50 * MIB, 81_559 * MIB, 2_619_000, 5120),
    "H200": Chip("NVIDIA H200", (9, 0), 132, 228 * KIB, 2048, 60 * MIB, 143_771 * MIB, 3_201_000, 6016),
    "B200": Chip("NVIDIA B200", (10, 0), 148, 228 * KIB, 2048, 126 * MIB, 183_359 * MIB, 3_996_000, 7680),
    "B300": Chip("NVIDIA B300", (10, 3), 160, 228 * KIB, 2048, 126 * MIB, 275_040 * MIB, 3_996_000, 7680),
    "RTX 5090": Chip("NVIDIA GeForce RTX 5090", (12, 0), 170, 100 * KIB, 1536, 96 * MIB, 32_607 * MIB, 14_001_000, 512),
    "GB10": Chip("NVIDIA GB10", (12, 1), 48, 100 * KIB, 1536, 24 * MIB, 119 * GIB, 4_266_000, 256, True),
    "A100": Chip("NVIDIA A100-SXM4-80GB", (8, 0), 108, 164 * KIB, 2048, 40 * MIB, 81_920 * MIB, 1_593_000, 5120),
    "RTX 3090": Chip("NVIDIA GeForce RTX 3090", (8, 6), 82, 100 * KIB, 1536, 6 * MIB, 24_576 * MIB, 9_751_000, 384),
    "RTX 4090": Chip("NVIDIA GeForce RTX 4090", (8, 9), 128, 100 * KIB, 1536, 72 * MIB, 24_564 * MIB, 10_501_000, 384),
    "Jetson Orin": Chip("Orin", (8, 7), 16, 164 * KIB, 1536, 4 * MIB, 61 * GIB, 3_200_000, 256, True),
}
