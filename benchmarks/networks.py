"""The networks that are timed. Each is a ResNet-20, or the screening network, with these options."""

from dataclasses import dataclass

LEARNING_RATE, MOMENTUM, WEIGHT_DECAY, ALPHA = 0.01, 0.9, 1e-4, 1.8


@dataclass(frozen=True)
class Network:
    batch_size: int = 128
    iebn: bool = False
    projection: bool = False  # 3x3 convolutions as shortcuts, in place of zero padding
    quotient: bool = False
    heads: int = 0  # 1 is self-attention
    seeds: int = 1
    screen: bool = False


NETWORKS = {
    "bn": Network(),
    "iebn": Network(iebn=True),
    "bn_projection": Network(projection=True),
    "quotient": Network(projection=True, quotient=True),
    "self": Network(heads=1),
    "mha": Network(batch_size=32, heads=8),
    "screen": Network(screen=True),
    "screen_self": Network(screen=True, heads=1),
    "screen_mha": Network(screen=True, heads=8),
    "single": Network(batch_size=32),
    "sweep": Network(batch_size=32, seeds=8),
}
