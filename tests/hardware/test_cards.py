import json

import pytest

from autofit.errors import BadInput
from autofit.hardware.cards import Card, all_cards, card_for, find_card, is_model, typical_card
from autofit.hardware.machine import Gpu
from autofit.sizes import GIB, MIB


@pytest.mark.parametrize(
    ("typed", "name"),
    [
        ("t4", "T4"),
        ("Tesla T4", "T4"),
        ("3090", "RTX 3090"),
        ("rtx3090", "RTX 3090"),
        ("rtx_3090_ti", "RTX 3090 Ti"),
        ("1080ti", "GTX 1080 Ti"),
        ("a10", "A10"),
        ("NVIDIA A10G", "A10G"),
        ("a10g 24gb", "A10G"),
        ("a100", "A100 SXM4 40GB"),
        ("A100-80GB", "A100 SXM4 80GB"),
        ("a100 80g", "A100 SXM4 80GB"),
        ("a10080gb", "A100 SXM4 80GB"),
        ("a100sxm40gb", "A100 SXM4 40GB"),
        ("a100sxm480gb", "A100 SXM4 80GB"),
        ("NVIDIA A100-SXM4-80GB", "A100 SXM4 80GB"),
        ("NVIDIA A100 80GB PCIe", "A100 PCIe 80GB"),
        ("V100-16GB", "V100 SXM2 16GB"),
        ("Tesla V100-PCIE-32GB", "V100 PCIe 32GB"),
        ("Tesla P100-PCIE-16GB", "P100 PCIe 16GB"),
        ("RTX 3080 Ti", "RTX 3080 Ti"),
        ("RTX 3080 Ti 16GB", "RTX 3080 Ti Laptop"),
        ("NVIDIA GeForce RTX 3080 Ti Laptop GPU", "RTX 3080 Ti Laptop"),
        ("RTX 2060", "RTX 2060"),
        ("RTX 2060 8GB", "RTX 2060 Super"),
        ("4060ti16gb", "RTX 4060 Ti 16GB"),
        ("NVIDIA H100 80GB HBM3", "H100 SXM5 80GB"),
        ("NVIDIA H100 PCIe", "H100 PCIe 80GB"),
        ("NVIDIA RTX 6000 Ada Generation", "RTX 6000 Ada"),
        ("b200", "B200"),
        ("NVIDIA B200", "B200"),
        ("B200 180GB", "B200"),
        ("b200-sxm-192gb", "B200"),
        ("NVIDIA B300 SXM6 AC", "B300"),
        ("NVIDIA GB200", "GB200"),
        ("gh200", "GH200 96GB"),
        ("NVIDIA GH200 480GB", "GH200 96GB"),
        ("NVIDIA GH200 120GB", "GH200 96GB"),
        ("GH200 Grace Hopper Superchip", "GH200 96GB"),
        ("NVIDIA GH200 144G HBM3e", "GH200 144GB"),
        ("h100", "H100 SXM5 80GB"),
        ("NVIDIA H100 NVL", "H100 NVL"),
        ("h100-94gb", "H100 NVL"),
        ("h200", "H200"),
        ("h200 sxm", "H200"),
        ("NVIDIA H200 NVL", "H200 NVL"),
        ("h200 pcie", "H200 NVL"),
        ("NVIDIA H20", "H20 96GB"),
        ("h2096gb", "H20 96GB"),
        ("NVIDIA H20-3e", "H20 141GB"),
        ("a800", "A800 SXM4 80GB"),
        ("NVIDIA A800-SXM4-80GB", "A800 SXM4 80GB"),
        ("NVIDIA A800 80GB PCIe", "A800 PCIe 80GB"),
        ("a800 40g", "A800 PCIe 40GB"),
        ("NVIDIA H800", "H800 SXM5 80GB"),
        ("NVIDIA H800 PCIe", "H800 PCIe 80GB"),
        ("rtx-pro-6000", "RTX PRO 6000"),
        ("rtx 6000 pro", "RTX PRO 6000"),
        ("RTX 6000 Blackwell", "RTX PRO 6000"),
        ("NVIDIA RTX PRO 6000 Blackwell Workstation Edition", "RTX PRO 6000"),
        ("NVIDIA RTX PRO 6000 Blackwell Max-Q Workstation Edition", "RTX PRO 6000 Max-Q"),
        ("NVIDIA RTX PRO 6000 Blackwell Server Edition", "RTX PRO 6000 Server"),
        ("NVIDIA RTX PRO 4000 Blackwell", "RTX PRO 4000"),
        ("NVIDIA RTX PRO 4000 Blackwell SFF Edition", "RTX PRO 4000 SFF"),
        ("NVIDIA RTX PRO 4500 Blackwell", "RTX PRO 4500"),
        ("NVIDIA RTX PRO 5000 Blackwell", "RTX PRO 5000 48GB"),
        ("NVIDIA RTX PRO 5000 72GB Blackwell", "RTX PRO 5000 72GB"),
        ("RTX 5090 Blackwell", "RTX 5090"),
        ("Quadro RTX 6000", "Quadro RTX 6000"),
        ("NVIDIA RTX 2000 Ada Generation", "RTX 2000 Ada"),
        ("NVIDIA RTX 2000 Ada Generation Laptop GPU", "RTX 2000 Ada Laptop"),
        ("rtx4000ada", "RTX 4000 Ada"),
        ("NVIDIA RTX 4000 SFF Ada Generation", "RTX 4000 SFF Ada"),
        ("NVIDIA RTX 4500 Ada Generation", "RTX 4500 Ada"),
        ("5000 ada", "RTX 5000 Ada"),
        ("3060", "RTX 3060"),
        ("3060 8gb", "RTX 3060 8GB"),
        ("NVIDIA GeForce RTX 3050 6GB Laptop GPU", "RTX 3050 Laptop 6GB"),
        ("NVIDIA GeForce RTX 3070 Laptop GPU", "RTX 3070 Laptop"),
        ("4050", "RTX 4050 Laptop"),
        ("laptop 4080", "RTX 4080 Laptop"),
        ("5070 ti mobile", "RTX 5070 Ti Laptop"),
        ("NVIDIA GeForce RTX 5090 Laptop GPU", "RTX 5090 Laptop"),
        ("NVIDIA GeForce RTX 4090 D", "RTX 4090 D"),
        ("gtx1650", "GTX 1650"),
        ("NVIDIA GeForce GTX 1660 SUPER", "GTX 1660 Super"),
        ("GeForce GTX 1660 Ti with Max-Q Design", "GTX 1660 Ti"),
        ("NVIDIA GB10", "GB10"),
        ("dgx-spark", "GB10"),
    ],
)
def test_names_as_people_type_them(typed, name):
    assert find_card(typed).name == name


@pytest.mark.parametrize(
    ("name", "vram_gb", "box_gb"),
    [("a100", 30, 40), ("a100", 40, 40), ("a100", 41, 80), ("a100", 99, 40), ("3080 ti", 16, 16)],
)
def test_the_budget_picks_among_sizes(name, vram_gb, box_gb):
    assert find_card(name, vram_gb * GIB).box_gb == box_gb


@pytest.mark.parametrize(("typed", "near"), [("3091", "RTX 3090"), ("t4 8gb", "T4 16GB"), ("", "such as T4")])
def test_an_unknown_card_gets_near_matches(typed, near):
    with pytest.raises(BadInput, match=near):
        find_card(typed)


def test_every_card_is_found_by_its_name_and_has_plausible_figures():
    for card in all_cards():
        assert find_card(card.name) == card
        assert find_card(card.name.replace(" ", "-"), card.box_gb * GIB) == card
        assert 0.85 * card.box_gb * GIB <= card.memory_bytes <= card.box_gb * GIB, card.name
        assert card.fp32_tflops <= card.tf32_tflops <= card.half_tflops, card.name
        assert card.link_gbs >= card.pcie_gbs
        assert (card.half_tflops == card.fp32_tflops) == (card.capability < (7, 0) or "GTX" in card.name)
        # Each multiprocessor has 64 or 128 cores, which do two operations a cycle.
        cores = card.multiprocessors * (64 if card.capability in [(6, 0), (7, 0), (7, 5), (8, 0)] else 128)
        assert 1.0 < card.fp32_tflops * 1000 / (2 * cores) < 2.7, card.name
        assert card.capability >= (8, 0) or card.tf32_tflops == card.fp32_tflops


def test_memory_is_the_reported_total_or_follows_the_rule():
    assert find_card("t4").memory_bytes == 15636365312
    assert find_card("1080 ti").memory_bytes == 11178 * MIB
    assert find_card("3070").memory_bytes == 7700 * MIB
    assert find_card("a10").memory_bytes == 22400 * MIB


@pytest.mark.parametrize(
    ("vram_gb", "name", "capability", "smallest"),
    [
        (8, "RTX 3070", (7, 5), "3070"),
        (10.5, "GTX 1080 Ti", (6, 1), "2080 ti"),
        (11, "GTX 1080 Ti", (6, 1), "2080 ti"),
        (16, "T4", (7, 0), "t4"),
        (24, "RTX 3090", (8, 6), "a10"),
        (80, "A100 SXM4 80GB", (8, 0), "a100 pcie 80gb"),
        (20, "RTX 3090", (8, 6), "4000 ada"),
        (94, "RTX PRO 6000", (9, 0), "h100 nvl"),
        (96, "RTX PRO 6000", (9, 0), "gh200"),
        (141, "H200", (9, 0), "h200"),
        (180, "B200", (10, 0), "b200"),
        (192, "B200", (10, 0), "b200"),
        (288, "B300", (10, 3), "b300"),
    ],
)
def test_a_typical_card_has_only_what_its_peers_have(vram_gb, name, capability, smallest):
    card = typical_card(int(vram_gb * GIB))
    assert (card.name, card.capability) == (name, capability)
    assert card.memory_bytes == find_card(smallest).memory_bytes


def test_no_size_on_a_box_counts_as_more_than_a_usual_card_of_that_size_has():
    for box_gb in {card.box_gb for card in all_cards()}:
        assert typical_card(box_gb * GIB).memory_bytes < box_gb * GIB
    assert typical_card(500 * GIB).memory_bytes == pytest.approx(464 * GIB)
    assert typical_card(289 * GIB).memory_bytes >= find_card("b300").memory_bytes


@pytest.mark.parametrize(
    ("name", "reported_gb", "multiprocessors"),
    [
        ("b200", 178.36, 148),
        ("b300", 267.69, 148),
        ("gh200", 94.5, 132),
        ("h100 nvl", 93.09, 132),
        ("h200 nvl", 139.72, 132),
        ("h20", 95.01, 78),
        ("a800", 79.25, 108),
        ("pro 6000", 94.97, 188),
        ("1660 ti", 5.8, 24),
        ("5050 laptop", 7.53, 20),
    ],
)
def test_memory_is_a_little_under_what_torch_reported(name, reported_gb, multiprocessors):
    card = find_card(name)
    assert 0.95 * reported_gb <= card.memory_bytes / GIB <= reported_gb
    assert card.multiprocessors == multiprocessors


def test_a_card_stored_by_the_last_release_loads(repository):
    stored = json.loads((repository / "tests/export/schema-1/result.json").read_text())["budget"]["card"]
    card = Card(**stored)
    assert (card.multiprocessors, card.unified_memory, card.on_nvlink_board) == (None, False, False)


def gpu(name, capability, total_mib):
    return Gpu(uuid="GPU-1", name=name, capability=capability, total_bytes=total_mib * MIB, free_bytes=0)


def test_a_card_here_keeps_its_own_name_and_memory():
    card, known = card_for(gpu("NVIDIA GeForce RTX 3080", (8, 6), 12040))
    assert known
    assert (card.name, card.box_gb, card.memory_bytes) == ("NVIDIA GeForce RTX 3080", 12, 12040 * MIB)
    assert card.bandwidth_gbs == 912


def test_an_unknown_card_borrows_rates_from_its_generation():
    card, known = card_for(gpu("NVIDIA H900", (9, 0), 81000))
    assert not known
    assert (card.box_gb, card.capability, card.multiprocessors) == (80, (9, 0), None)
    assert card.half_tflops == find_card("h100").half_tflops


def test_a_card_here_is_the_model_that_its_name_and_size_say():
    small = gpu("NVIDIA GeForce RTX 3060", (8, 6), 7900)
    assert is_model(small, find_card("3060 8gb"))
    assert is_model(small, find_card("3060"))
    assert not is_model(gpu("NVIDIA H100 NVL", (9, 0), 95320), find_card("h100"))
    assert not is_model(gpu("NVIDIA H900", (9, 0), 81000), find_card("h100"))
