"""The PyTorch baseline: eager or compiled, with fused attention, in whichever memory format is faster."""

import math
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from benchmarks.networks import ALPHA, LEARNING_RATE, MOMENTUM, WEIGHT_DECAY, Network


def quotient(x: torch.Tensor) -> torch.Tensor:
    return ALPHA * torch.sigmoid(x - math.log(ALPHA - 1))


def conv3x3(inputs: int, outputs: int, stride: int = 1) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False)


class IEBN(nn.BatchNorm2d):
    def __init__(self, channels: int) -> None:
        super().__init__(channels)
        self.weight_readjust = nn.Parameter(0.1 * torch.randn(channels))
        self.bias_readjust = nn.Parameter(-torch.ones(channels))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        gate = torch.sigmoid(x.mean((2, 3)) * self.weight_readjust + self.bias_readjust)
        normalised = functional.batch_norm(x, self.running_mean, self.running_var, training=self.training)
        return torch.addcmul(self.bias[:, None, None], normalised, (gate * self.weight)[:, :, None, None])


class Block(nn.Module):
    def __init__(self, network: Network, inputs: int, outputs: int) -> None:
        super().__init__()
        norm = IEBN if network.iebn else nn.BatchNorm2d
        self.network, self.extra = network, outputs - inputs
        self.conv1, self.bn1 = conv3x3(inputs, outputs, outputs // inputs), norm(outputs)
        self.conv2, self.bn2 = conv3x3(outputs, outputs), norm(outputs)
        if self.extra and network.projection:
            self.shortcut = nn.Sequential(conv3x3(inputs, outputs, 2), nn.BatchNorm2d(outputs))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        y = self.bn2(self.conv2(self.bn1(self.conv1(x)).relu_()))
        if self.extra and self.network.projection:
            x = quotient(self.shortcut(x)) if self.network.quotient else self.shortcut(x)
        elif self.extra:
            x = functional.pad(x[:, :, ::2, ::2], (0, 0, 0, 0, self.extra // 2, self.extra // 2))
        return x * quotient(y) if self.network.quotient else (y + x).relu_()


class Attention(nn.Module):
    """Named as `from_torch` expects, which for several heads means that `key` makes the queries."""

    def __init__(self, channels: int, heads: int) -> None:
        super().__init__()
        self.heads, self.roles = heads, ("query", "key", "value") if heads == 1 else ("key", "query", "val")
        self.weights = nn.Parameter(torch.full((1,), 0.1))
        for name in self.roles:
            self.add_module(name, nn.Linear(channels, channels))
        self.linear = nn.Identity() if heads == 1 else nn.Linear(channels, channels)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        pixels = x.flatten(2).transpose(1, 2)
        split = [
            getattr(self, name)(pixels).unflatten(2, (self.heads, -1)).transpose(1, 2) for name in self.roles
        ]
        y = functional.scaled_dot_product_attention(*split, scale=1.0 if self.heads == 1 else None)
        return x + self.weights * self.linear(y.transpose(1, 2).flatten(2)).transpose(1, 2).unflatten(
            2, x.shape[2:]
        )


class ResNet20(nn.Module):
    def __init__(self, network: Network) -> None:
        super().__init__()
        self.activate = quotient if network.quotient else torch.relu_
        self.conv1, self.bn1 = conv3x3(3, 16), (IEBN if network.iebn else nn.BatchNorm2d)(16)
        for stage, (inputs, width) in enumerate(((16, 16), (16, 32), (32, 64)), 1):
            blocks = [Block(network, before, width) for before in (inputs, width, width)]
            self.add_module(f"layer{stage}", nn.Sequential(*blocks))
            self.add_module(
                f"att{stage}", Attention(width, network.heads) if network.heads else nn.Identity()
            )
        self.fc = nn.Linear(64, 10)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = self.activate(self.bn1(self.conv1(x)))
        for stage in (1, 2, 3):
            x = getattr(self, f"att{stage}")(getattr(self, f"layer{stage}")(x))
        return self.fc(x.mean((2, 3)))


class ScreenNet(nn.Module):
    """Its layers have jaxgate's names. The fixed first layer is random, which takes as long as any."""

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("whitening", torch.randn(32, 3, 2, 2) / 12**0.5)
        for stage, (inputs, width) in enumerate(((32, 32), (32, 64), (64, 128)), 1):
            self.add_module(f"stage{stage}_conv", nn.Conv2d(inputs, width, 3, 1, int(stage > 1), bias=False))
            self.add_module(f"stage{stage}_norm", nn.BatchNorm2d(width))
            self.add_module(f"stage{stage}_block1", Block(Network(), width, width))
        self.head = nn.Linear(128, 10)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = functional.conv2d(x, self.whitening).relu_()
        for stage in (1, 2, 3):
            conv, norm, block = (getattr(self, f"stage{stage}_{name}") for name in ("conv", "norm", "block1"))
            x = functional.pad(x, (0, 1, 0, 1)) if stage == 3 else x
            x = block(norm(functional.max_pool2d(conv(x), 2)).relu_())
        return self.head(functional.max_pool2d(x, 4).flatten(1)) / 6


def new_model(network: Network) -> nn.Module:
    return ScreenNet() if network.screen else ResNet20(network)


def initial_weights(network: Network) -> dict[str, Any]:
    torch.manual_seed(0)
    return {name: value.numpy() for name, value in new_model(network).state_dict().items()}


def memory_formats(compiled: bool) -> tuple[torch.memory_format, ...]:
    """Those worth timing. On a GPU, the compiler chooses the format of the maps itself."""
    if compiled and torch.cuda.is_available():
        return (torch.channels_last,)
    return torch.channels_last, torch.contiguous_format


def make_step(
    network: Network,
    weights: dict[str, Any],
    images: Any,
    labels: Any,
    compiled: bool = False,
    bfloat16: bool = False,
) -> Callable[[], float]:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cuda":  # as XLA does: time cuDNN's kernels, and multiply in TF32
        torch.backends.cudnn.benchmark = True
        torch.set_float32_matmul_precision("high")
    targets = torch.tensor(labels, dtype=torch.long, device=device)

    def build(layout: torch.memory_format) -> Callable[[], float]:
        model = new_model(network)
        model.load_state_dict({name: torch.tensor(value) for name, value in weights.items()})
        model.to(device, memory_format=layout)
        optimizer = torch.optim.SGD(model.parameters(), LEARNING_RATE, MOMENTUM, weight_decay=WEIGHT_DECAY)
        inputs = torch.tensor(images, device=device).permute(0, 3, 1, 2).contiguous(memory_format=layout)

        mode = "reduce-overhead" if device == "cuda" else None  # replays the kernels as a CUDA graph
        forward = torch.compile(model, mode=mode) if compiled else model

        def step() -> Any:
            optimizer.zero_grad()
            with torch.autocast(device, torch.bfloat16, enabled=bfloat16):
                loss = functional.cross_entropy(forward(inputs), targets)
            loss.backward()
            optimizer.step()
            return loss.detach()

        return step

    def seconds(layout: torch.memory_format) -> float:
        step, times = build(layout), []
        for _ in range(3):
            started = time.perf_counter()
            float(step())
            times.append(time.perf_counter() - started)
        return min(times)

    return build(min(memory_formats(compiled), key=seconds))
