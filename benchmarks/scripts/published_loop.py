"""The training loops that a row of programs.jsonl describes, made from its settings.

python published_loop.py 'ROW AS JSON'
"""

import json
import math
import sys
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn import functional

Settings = dict[str, Any]
Mark = Callable[[str, int, int], None]
TYPES = {"fp16": torch.float16, "bf16": torch.bfloat16, "fp32": torch.float32}
# The names of GPUMemNet's and NVIDIA's nets in timm and torchvision.
RENAMED = {"Xception": "legacy_xception", "mobilenetV2": "mobilenet_v2", "ResNet-50": "resnet50"}


class Loop(NamedTuple):
    model: nn.Module
    optimizer: torch.optim.Optimizer
    loss: Callable[[], torch.Tensor]
    autocast: str | None = None
    keeps_gradients: bool = False
    clips: bool = False
    # What stays on the card beside the training.
    resident: Any = None


def classifier(settings: Settings, device: str, is_timm: bool) -> Loop:
    words = settings["model"].removeprefix("torchvision ").replace(",", "").split()
    name, classes = RENAMED.get(words[0], words[0]), int(words[-2]) if words[-1] == "classes" else 1000
    if is_timm:
        import timm

        timm.layers.set_fused_attn(settings.get("fused_attention", True))
        model = timm.create_model(name, num_classes=classes)
    else:
        import torchvision

        # Its own initialisation draws each of Inception's weights until it lies within bounds.
        quick = {"init_weights": False} if name == "inception_v3" else {}
        model = torchvision.models.get_model(name, num_classes=classes, **quick)
    precision, *how = settings.get("precision", "fp32").replace(",", "").split()
    dtype = TYPES["fp32" if "autocast" in how else precision]
    layout = torch.channels_last if settings.get("channels_last") else torch.contiguous_format
    model.to(device, dtype, memory_format=layout).train()
    if "SGD" in (named := settings["optimizer"]):
        foreach = False if "per tensor" in named else None
        optimizer = torch.optim.SGD(
            model.parameters(), 1e-4, 0.9, nesterov="Nesterov" in named, foreach=foreach
        )
    else:
        optimizer = torch.optim.Adam(model.parameters())
    rows, side = settings["batch_size"], settings["image_size"]
    images = torch.empty(rows, 3, side, side, device=device, dtype=dtype, memory_format=layout)
    labels = torch.zeros(rows, dtype=torch.long, device=device)

    def loss() -> torch.Tensor:
        scores = model(images)
        return functional.cross_entropy(scores[0] if isinstance(scores, tuple) else scores, labels)

    autocast = precision if "autocast" in how else settings.get("autocast")
    return Loop(model, optimizer, loss, autocast, settings.get("zero_grad") == "keeps the tensors")


def flux(settings: Settings, device: str) -> Loop:
    """FLUX.2 klein 4B on cached latents and prompts, beside the DINOv2 that judges its samples."""
    import peft
    import transformers
    from diffusers import Flux2Transformer2DModel

    judge = transformers.Dinov2Model(transformers.Dinov2Config(image_size=518, patch_size=14)).to(device)
    shape = {"num_layers": 5, "num_single_layers": 20, "num_attention_heads": 24, "joint_attention_dim": 7680}
    with torch.device("meta"):
        model = Flux2Transformer2DModel(**shape, guidance_embeds=False).to(torch.bfloat16)
    model.to_empty(device=device)
    if settings["use_gc"]:
        model.enable_gradient_checkpointing()
    if settings["method"] != "full":
        more = {"total_step": 1000} if settings["method"] == "ADALORA" else {}
        config = peft.get_peft_config({"peft_type": settings["method"], **settings["adapter"], **more})
        model = peft.get_peft_model(model, config, autocast_adapter_dtype=settings["autocast_adapter_dtype"])
    rows, patches, words = (
        settings["batch_size"],
        (settings["resolution"] // 16) ** 2,
        settings["max_sequence_length"],
    )
    empty, zeros = (
        partial(torch.empty, device=device, dtype=torch.bfloat16),
        partial(torch.zeros, device=device),
    )
    inputs = {
        "hidden_states": empty(rows, patches, 128),
        "encoder_hidden_states": empty(rows, words, 7680),
        "timestep": zeros(rows),
        "img_ids": zeros(rows, patches, 4),
        "txt_ids": zeros(rows, words, 4),
    }
    optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad])

    def loss() -> torch.Tensor:
        return functional.mse_loss(model(**inputs).sample.float(), inputs["hidden_states"].float())

    return Loop(model.train(), optimizer, loss, clips=True, resident=judge)


class SpelledNorm(nn.LayerNorm):
    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        centred = hidden - hidden.mean(-1, keepdim=True)
        deviation = torch.sqrt(hidden.var(-1, correction=0, keepdim=True) + self.eps)
        return self.weight * (centred / deviation) + self.bias


class Block(nn.Module):
    """One of GPT-2's, with torch's kernels or spelled out."""

    def __init__(self, width: int, settings: Settings) -> None:
        super().__init__()
        self.is_spelled, self.is_fused = (
            settings["norm_and_gelu"] == "written out",
            settings["attention"] == "SDPA",
        )
        self.norms = nn.ModuleList(
            (SpelledNorm if self.is_spelled else nn.LayerNorm)(width) for _ in range(2)
        )
        self.projections = nn.ModuleList(nn.Linear(width, width, bias=False) for _ in range(3))
        self.output, self.drop = nn.Linear(width, width), nn.Dropout(0.1)
        self.wide, self.narrow = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        normed = self.norms[0](hidden)
        query, key, value = (one(normed).unflatten(-1, (-1, 64)).transpose(1, 2) for one in self.projections)
        if self.is_fused:
            mixed = functional.scaled_dot_product_attention(query, key, value, dropout_p=0.1, is_causal=True)
        else:
            future = torch.ones(
                hidden.shape[1], hidden.shape[1], dtype=torch.bool, device=hidden.device
            ).triu(1)
            scores = (query @ key.transpose(2, 3)).masked_fill_(future, -math.inf)
            mixed = self.drop(torch.softmax(scores / 8, -1)) @ value
        hidden = hidden + self.drop(self.output(mixed.transpose(1, 2).flatten(2)))
        wide = self.wide(self.norms[1](hidden))
        if self.is_spelled:
            wide = 0.5 * wide * (1 + torch.tanh(math.sqrt(2 / math.pi) * (wide + 0.044715 * wide**3)))
        else:
            wide = functional.gelu(wide, approximate="tanh")
        return hidden + self.drop(self.narrow(wide))


def decoder(settings: Settings, device: str) -> Loop:
    layers, width = map(int, settings["model"].split()[0].split("x"))
    words, blocks = settings["vocab"], [Block(width, settings) for _ in range(layers)]
    head = nn.LayerNorm(width), nn.Linear(width, words, bias=False)
    model = nn.Sequential(nn.Embedding(words, width), nn.Dropout(0.1), *blocks, *head)
    model.to(device, TYPES[settings["weights"]])
    optimizer = torch.optim.AdamW(model.parameters(), fused="fused" in settings["optimizer"] or None)
    ids = torch.zeros(settings["batch_size"], settings["seq_len"], dtype=torch.long, device=device)
    return Loop(model, optimizer, lambda: functional.cross_entropy(model(ids).flatten(0, 1), ids.flatten()))


def builder_of(row: dict[str, Any]) -> Callable[[Settings, str], Loop] | None:
    """None where the row ran a project's own model code, or compiled it."""
    settings = row["settings"]
    if "image_size" in settings and "text_tokens" not in settings:
        return partial(classifier, is_timm=library_of(row) == "timm")
    if "FLUX.2-klein" in settings.get("model_id", ""):
        return flux
    return decoder if "norm_and_gelu" in settings and not settings["compile"] else None


def library_of(row: dict[str, Any]) -> str:
    """The one that has its model."""
    settings = row["settings"]
    if "image_size" not in settings:
        return "diffusers" if "model_id" in settings else "torch"
    return "timm" if "timm" in row["versions"] else settings.get("library", "torchvision")


def train(row: dict[str, Any], device: str, steps: int, mark: Mark = lambda *_: None) -> None:
    build = builder_of(row)
    assert build is not None
    loop = build(row["settings"], device)
    for step in range(steps):
        mark("forward", step, 0)
        loop.optimizer.zero_grad(set_to_none=not loop.keeps_gradients)
        with (
            torch.autocast(torch.device(device).type, TYPES[loop.autocast])
            if loop.autocast
            else nullcontext()
        ):
            loss = loop.loss()
        mark("backward", step, 0)
        loss.backward()
        mark("optimizer", step, 0)
        if loop.clips:
            nn.utils.clip_grad_norm_(loop.model.parameters(), 1.0)
        loop.optimizer.step()


if __name__ == "__main__":
    given = json.loads(sys.argv[1])
    torch.set_float32_matmul_precision("high" if given["settings"].get("tf32") else "highest")
    train(given, "cuda", steps=6)
