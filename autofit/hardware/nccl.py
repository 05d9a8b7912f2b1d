"""What NCCL holds on a card, outside torch's allocator.

The figures are fitted, on the safe side, to nvidia-smi's memory less torch's reserved memory in the runs of
github.com/MehranKeivanimehr/multi-gpu-systems-lab.
"""

from autofit.hardware.cards import Card
from autofit.setup import Setup
from autofit.sizes import MIB

# A rank that is alone still takes buffers. An RTX A6000 held 795 MiB with one communicator, and 1,185 with two.
ALONE_BYTES = 390 * MIB
# GTX 1080 Tis under ZeRO held 248, 658 and 854 MiB more than one card with 1, 3 and 5 peers. Under DDP each
# further peer took about 140 MiB, and this is the lowest line of that slope that is above all three.
BASE_BYTES, PEER_BYTES = 240 * MIB, 140 * MIB
# Assumed: the line holds up to 16 cards in a machine, and any number of other machines count as a ring's two
# neighbours. NCCL's memory does not grow beyond two machines (github.com/NVIDIA/nccl/issues/986).
MOST_LOCAL_PEERS, NETWORK_PEERS = 15, 2
# NVLink boards use more channels. A communicator took this much on two A100s and on more
# (github.com/NVIDIA/nccl/issues/964).
BOARD_PAIR_BYTES, BOARD_BYTES = 544 * MIB, 688 * MIB
# FSDP1 held up to 686 MiB more than DDP on the same cards. Some of that may be another rank's tensors.
FSDP1_BYTES = 690 * MIB


def nccl_bytes(card: Card, gpus: int, nodes: int, setup: Setup) -> int:
    """On the fullest card."""
    # DeepSpeed makes a copy of the world's process group.
    communicators = 1 if setup.deepspeed is None else 2
    if gpus * nodes == 1:
        return communicators * ALONE_BYTES if setup.fsdp is not None or setup.deepspeed is not None else 0
    peers = min(gpus - 1, MOST_LOCAL_PEERS) + (NETWORK_PEERS if nodes > 1 else 0)
    size_bytes = BASE_BYTES + peers * PEER_BYTES
    if card.on_nvlink_board:
        size_bytes = max(size_bytes, communicators * (BOARD_PAIR_BYTES if peers == 1 else BOARD_BYTES))
    return size_bytes + FSDP1_BYTES if str((setup.fsdp or {}).get("version")) == "1" else size_bytes
