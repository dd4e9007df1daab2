"""The typed settings of a run. The manual's reference is written from the docstrings of these fields."""

from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from jaxgate.config.values import (
    MAX_BATCH,
    MAX_COUNT,
    Activation,
    Count,
    Fraction,
    Integer,
    Interpolation,
    NonNegative,
    Number,
    OptionalCount,
    Options,
    PartName,
    Positive,
    Section,
    Seed,
    Seeds,
    SplitName,
    at_most,
    none_by_name,
)

_Channels = Annotated[OptionalCount, at_most(1_000_000)]
_Epochs = Annotated[NonNegative, at_most(MAX_COUNT)]


class DataConfig(Section):
    """Where the images come from, how they are split, and how they are augmented."""

    source: str = "digits"
    """`digits`, `tfds:NAME`, or the path of a dataset in any format that jaxgate reads."""

    splits: dict[SplitName, str] = Field(default_factory=dict)
    """The source's names for the `train`, `validation` and `test` splits, if jaxgate does not find them."""

    validation_fraction: Fraction = 0.1
    """The share of the training images that is held out, if the source has no validation split. With 0 there
    is no validation, and the last epoch is tested."""

    test_fraction: Annotated[Fraction, Field(gt=0)] = 0.2
    """The share that is held out for the test, if the source has no split for it."""

    split_seed: Seed = 0
    """Decides which images are held out or kept by a limit. It is the same for every seed of a run."""

    train_limit: OptionalCount = None
    """Uses only this many training images. The validation images are held out of them."""

    test_limit: OptionalCount = None
    """Uses only this many test images."""

    image_size: Annotated[Count, at_most(4096)] | None = None
    """Crops or stretches each image to a square of this side. If unset, the data decides."""

    channels: Literal[1, 3] | None = None
    """Converts the images to grey or to colour. If unset, the data decides."""

    crop_fraction: Annotated[Positive, Field(le=1)] = 1.0
    """The central share of an image that is kept when it is resized."""

    stretch: bool = False
    """Stretches an image to the network's proportions, where otherwise its longer side is cropped."""

    interpolation: Interpolation = "bicubic"
    """The filter that resizes images."""

    layout: Literal["NHWC", "NCHW"] | None = None
    """The order of an array's axes, where its shape does not tell."""

    value_range: tuple[Number, Number] | None = None
    """`[black, white]` for images that are not 8-bit. If unset, it is guessed from the training split."""

    mean: tuple[Number, ...] | None = None
    """Each channel's mean, with black at 0 and white at 1. If unset, it is measured on up to 10 million
    training pixels."""

    std: tuple[Positive, ...] | None = None
    """Each channel's standard deviation, likewise."""

    crop_padding: Annotated[Integer, Field(ge=0), at_most(100_000)] = 0
    """Shifts each training image at random, by up to this many pixels. The papers use 4."""

    flip: bool = False
    """Mirrors each training image at random."""

    alternate_flips: bool = False
    """With `flip`, mirrors each image in every other epoch, and not at random."""

    augment: PartName | None = None
    """`mixup`, `cutout`, or a function of your own."""

    augment_options: Options = Field(default_factory=dict)
    """Keywords for that function."""

    stream: bool = False
    """Decodes each batch from the files, and keeps no images in memory. It needs the `stream` extra."""

    stream_processes: Annotated[Integer, Field(ge=0, le=256)] = 0
    """The processes that decode a stream. With 0 it is decoded on a thread for each core, up to 128."""

    random_resized_crop: bool = False
    """Adds ImageNet's random crop to a stream."""

    mix_source: str | None = None
    """A second dataset, whose images join each batch. They enter its statistics, and carry no loss."""

    mix_ratio: Annotated[NonNegative, at_most(MAX_BATCH)] = 0.0
    """How many of those images join a batch, as a share of its size."""

    max_unpacked_gb: Positive = 16.0
    """The largest size of an unpacked archive, an array file or a decoded split."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.value_range and not self.value_range[0] < self.value_range[1]:
            raise ValueError("value_range must be the value of black, and then a larger one for white")
        if len(set(self.splits.values())) < len(self.splits):
            raise ValueError("splits names the same images for two splits")
        if self.mix_ratio and not self.mix_source:
            raise ValueError("mix_ratio needs mix_source, the data to mix in")
        if self.mix_ratio and self.stream:
            raise ValueError("mix_ratio cannot be used with stream")
        if self.random_resized_crop and not self.stream:
            raise ValueError("random_resized_crop reads full-size images, so it needs stream = true")
        return self


class ModelConfig(Section):
    """The network, and the parts that it is built from."""

    name: PartName = "resnet20"
    """A bundled backbone, such as `resnet20`, `densenet40` or `screennet`, or a factory of your own."""

    norm: PartName = "bn"
    """The layer after each convolution: `bn`, `iebn`, `group`, `gated_group`, `layer`, `gated_layer`,
    `instance`, or your own. The two layer norms work over height, width and channels."""

    attention: PartName | None = None
    """`none`, `self`, `mha`, `cbam`, `se`, `eca`, `srm`, `layer_scale`, or a layer of your own."""

    block: PartName = "residual"
    """`residual`, `quotient`, `additive_twin`, or your own. `basic` and `bottleneck` are `residual` of that
    shape."""

    attention_at: Literal["stages", "blocks"] = "stages"
    """Puts an attention layer after each stage, or on the branch of each block."""

    options: Options = Field(default_factory=dict)
    """Keywords for a model of your own."""

    norm_options: Options = Field(default_factory=dict)
    """Keywords for the norm."""

    attention_options: Options = Field(default_factory=dict)
    """Keywords for the attention layer."""

    block_options: Options = Field(default_factory=dict)
    """Keywords for the block."""

    width: _Channels = None
    """The stem's channels, or DenseNet's growth rate. If unset, it is the published network's."""

    bottleneck: bool | None = None
    """Whether blocks have three convolutions and not two. If unset, the depth decides."""

    groups: _Channels = None
    """The groups of a bottleneck's middle convolution, as in ResNeXt."""

    group_width: _Channels = None
    """The channels of each of those groups, in the first stage."""

    shortcut: Literal["pad", "conv1x1", "conv3x3"] | None = None
    """The shortcut of a block that changes its input's shape. If unset, it is `conv1x1` in bottleneck and
    ImageNet networks, `conv3x3` in other quotient networks, and otherwise `pad`."""

    init: Literal["he", "he_all", "torch"] = "he"
    """`he` is He-normal by fan-out, with PyTorch's default head. `he_all` is He-normal for the head too, and
    `torch` is PyTorch's default everywhere."""

    alpha: Annotated[Number, Field(gt=1)] = 1.8
    """The upper bound of the quotient activation."""

    stem_activation: Activation | None = None
    """The activation after the stem's norm. If unset, it suits the block."""

    shortcut_activation: Activation | None = None
    """The activation after a projecting shortcut. If unset, it is the block's own."""

    branch_activation: Activation | None = None
    """The activation at the end of a block's branch. If unset, it is the block's own."""

    output_activation: Activation | None = None
    """The activation after branch and shortcut have joined. If unset, it is the block's own."""

    combine: Literal["add", "multiply"] | None = None
    """How branch and shortcut join. If unset, it is the block's own way."""

    norm_momentum: Fraction = 0.9
    """The share of its running statistics that a batch norm keeps at each step."""

    norm_groups: OptionalCount = None
    """The groups of a group norm. If unset, there are 8, or 2 in DenseNet."""

    norm_scale_init: Number = 1.0
    """The initial scale of each norm on the main path."""

    stats_group_size: OptionalCount = None
    """How many examples share batch statistics, whatever the hardware. If unset, the whole batch does. IEBN's
    paper has 64."""

    noise_scale: Number = 1.0
    """A constant that multiplies a batch norm's normalised values."""

    noise_shift: Number = 0.0
    """A constant that is added to them."""

    frozen_gate: bool = False
    """Holds the gate of a gated norm at its initial value. This is IEBN's control."""

    gate_operator: Literal["linear", "identity", "dense"] = "linear"
    """What the gate makes of each channel's mean: a scale and a bias, nothing, or a dense layer across the
    channels."""

    gate_position: Literal["scale", "bias", "both"] = "scale"
    """What the gate multiplies."""

    gate_activation: Literal["sigmoid", "tanh", "relu", "softmax"] = "sigmoid"
    """The gate's last function."""

    gate_scale_init: Number = 0.0
    """The initial value of the gate's scale."""

    gate_bias_init: Number = -1.0
    """The initial value of the gate's bias."""

    attention_residual: Literal["none", "plain", "weighted"] | None = None
    """Whether an attention layer returns F(x), x + F(x), or x + w F(x) with w starting at 0. If unset, it is
    the layer's own way."""

    attention_control: Literal["identity", "uniform"] | None = None
    """Switches attention off. A position then attends only to itself, or to all positions alike."""

    attention_scaled: bool | None = None
    """Whether scores are divided by the root of a head's size. If unset, only `mha` does that."""

    num_heads: Count = 8
    """The heads of `mha`."""

    reduction: Count = 16
    """How many times narrower than its input the hidden layer of `cbam` or `se` is."""


class TrainConfig(Section):
    """How long to train, in which batches, and on which loss."""

    epochs: Annotated[Count, at_most(1_000_000_000)] = 10
    """The passes over the training images. The last, incomplete batch of each is dropped."""

    batch_size: Annotated[Count, at_most(MAX_BATCH)] = 128
    """The images in one seed's batch, over all its devices."""

    eval_batch_size: Annotated[OptionalCount, at_most(MAX_BATCH)] = None
    """The images that are scored at once. If unset, it is the batch size."""

    dtype: Literal["float32", "bfloat16"] = "float32"
    """The type to compute in. Parameters, statistics and logits stay in float32."""

    matmul_precision: Literal["default", "high", "highest"] = "default"
    """The precision of float32 products and convolutions. `default` is the device's fastest: TF32 on a recent
    NVIDIA GPU, and one bfloat16 pass on a TPU. `high` gives a TPU three passes, and `highest` is full
    float32."""

    deterministic: bool = False
    """Makes a GPU use only kernels that give the same bits each time, which is slower."""

    label_smoothing: Fraction = 0.0
    """The share of each target that is spread evenly over all the classes."""

    loss: PartName = "cross_entropy"
    """The training loss: `cross_entropy`, or a function of your own."""

    loss_options: Options = Field(default_factory=dict)
    """Keywords for that function."""

    score_with_mirror: bool = False
    """Validation and test average each image's logits with those of its mirror image. `predict` does not."""

    fast_paths: bool = True
    """Uses jaxgate's faster forms of convolutions, norms and attention."""


class OptimizerConfig(Section):
    """The optimizer, and the schedule of its learning rate."""

    name: PartName = "sgd"
    """`sgd`, `adam`, `adamw`, `muon`, or any optax factory, such as `optax:lion`."""

    options: Options = Field(default_factory=dict)
    """Keywords for the optimizer. Adam has `b2` and `eps`, and `muon` has `ns_steps` (5),
    `adam_rate_factor` (1/3) and `dense` (true)."""

    learning_rate: Positive = 0.1
    """The rate at the schedule's peak."""

    momentum: Fraction = 0.9
    """For Adam this is its first decay rate, b1."""

    nesterov: bool = False
    """Uses Nesterov's form of momentum."""

    weight_decay: NonNegative = 1e-4
    """`sgd` and `adam` add it to the gradient, as in PyTorch. `adamw` and `muon` decouple it."""

    decay_on: Literal["all", "kernels"] = "all"
    """`kernels` spares biases, scales and whatever else has under two axes in one layer. Frozen gates are
    always spared."""

    schedule: Literal["constant", "step", "cosine", "linear"] = "cosine"
    """How the rate changes. `cosine` and `linear` fall to zero."""

    milestones: tuple[Annotated[_Epochs, Field(gt=0)], ...] = (0.5, 0.75)
    """When `step` lowers the rate: in epochs, or below 1 in shares of the run."""

    step_factor: Positive = 0.1
    """What multiplies the rate at each milestone."""

    warmup_epochs: _Epochs = 0.0
    """The length of a linear ramp at the start."""

    accumulate: Annotated[Count, at_most(MAX_BATCH)] = 1
    """The batches whose gradients are averaged for each update."""

    average: Annotated[Fraction | None, BeforeValidator(none_by_name)] = None
    """The decay, at each update, of a running average of the weights. The average is scored and kept."""

    clip: Annotated[Positive | None, BeforeValidator(none_by_name)] = None
    """Scales each update's gradient down to this norm, taken over all the parameters, if it is larger."""


class PretrainedConfig(Section):
    """The run whose network this one starts from."""

    run: str | None = None
    """The folder of a trained or imported run. The model and the preprocessing default to that run's."""

    seed: Seed = 0
    """Which of its seeds to start from."""

    keep_head: bool = False
    """Keeps the layer named `head`, which is otherwise made anew for the data's classes. A kept head is
    matched to them by name, or with a warning by position."""


class MeshConfig(Section):
    """How seeds and batches are spread over devices. jaxgate chooses whatever is unset."""

    seed: OptionalCount = None
    """The rows of the mesh. Each row trains its own seeds."""

    data: OptionalCount = None
    """The devices in a row, which share each batch. It must divide the batch size."""

    seeds_per_device: OptionalCount = None
    """The seeds that a row trains together, under `vmap`. With 1 they take turns."""


class CheckpointConfig(Section):
    """How often a seed is saved, and how many of its checkpoints are kept."""

    every_seconds: Positive = 60.0
    """The time between saves."""

    every_steps: OptionalCount = None
    """Also saves at each multiple of this step."""

    keep: Annotated[Count, Field(ge=2)] = 2
    """The checkpoints that are kept for each seed. It is at least 2, in case the newest is damaged."""


class ProbeConfig(Section):
    """Measurements of the gates and of batch noise, taken during training."""

    gates: bool = False
    """Records the gates' statistics after each epoch, on 128 validation images."""

    noise: bool = False
    """Measures the batch noise of the chosen checkpoint, on training images."""

    noise_batch_sizes: Annotated[tuple[Annotated[Count, Field(ge=2)], ...], Field(min_length=1)] = (8, 32)
    """The batch sizes at which noise is measured."""

    noise_draws: Annotated[Count, Field(ge=2), at_most(1_000_000)] = 8
    """The batches that are drawn around each example."""

    noise_examples: Count = 4
    """The examples that are held fixed."""


class LogConfig(Section):
    """Logs beyond the run's own records."""

    tensorboard: bool = False
    """Also writes the metrics for TensorBoard. It needs the `tensorboard` extra."""


class Config(Section):
    """All the settings of a run. `load_config` reads one from a file."""

    description: str = ""
    """A line about the config, which `jaxgate list` shows."""

    seeds: Seeds = (0,)
    """A count, which means the seeds from 0 up, or a list. The limit is 10,000."""

    data: DataConfig = DataConfig()
    model: ModelConfig = ModelConfig()
    train: TrainConfig = TrainConfig()
    optimizer: OptimizerConfig = OptimizerConfig()
    pretrained: PretrainedConfig = PretrainedConfig()
    mesh: MeshConfig = MeshConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    probes: ProbeConfig = ProbeConfig()
    log: LogConfig = LogConfig()

    @property
    def foreign_per_batch(self) -> int:
        """Images from `data.mix_source` that join each batch."""
        return round(self.data.mix_ratio * self.train.batch_size)

    @property
    def images_per_batch(self) -> int:
        """The size of a batch with those images in it."""
        return self.train.batch_size + self.foreign_per_batch

    @model_validator(mode="after")
    def _groups_fill_batch(self) -> Self:
        size = self.model.stats_group_size
        if size and self.images_per_batch % size:
            raise ValueError(
                f"model.stats_group_size={size} does not divide the batch of {self.images_per_batch}"
            )
        return self
