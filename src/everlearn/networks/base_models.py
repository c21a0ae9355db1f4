"""The base models of the two recipes."""

from collections.abc import Sequence
from dataclasses import replace
from math import prod

from everlearn.core.formats import Input, TaskFormat
from everlearn.networks.blueprint import Blueprint
from everlearn.networks.layers import Conv, Dense, Head, Layer

_MIN_PAPER_IMAGE_SIDE = 36
_PATCHES_PER_SIDE = 14
_FRAME_MEAN_SUBTRACTION = 0.85


def create_paper_blueprint(task_format: TaskFormat) -> Blueprint:
    """Return the architecture of the thesis's table 5.2.

    Images that are too small for its convolutions get those of the `fast` recipe. A task with
    memory and no images gets the reservoir report's readout: one hidden layer of 250 units.
    """
    if task_format.memory and not task_format.has_images:
        (input_format,) = task_format.inputs
        hidden = Dense("fc1", input_format.size, 250)
        return Blueprint(
            {input_format.name: [hidden]}, [], Head("fc4", 250, task_format.actions.count)
        )
    return Blueprint(
        encoders={
            input_format.name: _create_encoder(
                input_format, _create_paper_convs(input_format), 512, normalize=False
            )
            for input_format in task_format.inputs
        },
        trunk=[Dense("fc2", 512, 256), Dense("fc3", 256, 128)],
        head=Head("fc4", 128, task_format.actions.count),
    )


def create_fast_blueprint(task_format: TaskFormat) -> Blueprint:
    """Return a narrower thesis network with cheaper convolutions, LayerNorm and a dueling head."""
    return Blueprint(
        encoders={
            input_format.name: _create_encoder(
                input_format, _create_fast_convs(input_format), 256, normalize=True
            )
            for input_format in task_format.inputs
        },
        trunk=[Dense("fc2", 256, 128, normalize=True), Dense("fc3", 128, 128, normalize=True)],
        head=Head("fc4", 128, task_format.actions.count, dueling=not task_format.is_continuous),
    )


def create_linear_blueprint(task_format: TaskFormat) -> Blueprint:
    """Return the reservoir's linear readout: only a head, on a single input."""
    (input_format,) = task_format.inputs
    return Blueprint(
        {input_format.name: []}, [], Head("fc4", input_format.size, task_format.actions.count)
    )


def _create_paper_convs(input_format: Input) -> list[Conv]:
    if input_format.kind != "image" or min(input_format.shape[1:]) < _MIN_PAPER_IMAGE_SIDE:
        return _create_fast_convs(input_format)
    first_conv = Conv("conv1", input_format.shape[0], 32, kernel=8, stride=4)
    return [first_conv, Conv("conv2", 32, 64, kernel=4, stride=2), Conv("conv3", 64, 64, kernel=3)]


def _create_fast_convs(input_format: Input) -> list[Conv]:
    if input_format.kind != "image":
        return []
    channels, height, width = input_format.shape
    # Non-overlapping patches reduce any image to a small grid in one cheap layer.
    patch_size = min(round((height * width) ** 0.5 / _PATCHES_PER_SIDE), min(height, width) // 4)
    if patch_size <= 1:
        return [Conv("conv1", channels, 16, kernel=3)]
    motion = _FRAME_MEAN_SUBTRACTION if input_format.stacked else 0.0
    first_conv = _pad_to_cover_input(
        Conv("conv1", channels, 16, patch_size, patch_size, motion), (height, width)
    )
    grid_shape = (first_conv.output_side(height), first_conv.output_side(width))
    return [first_conv, _pad_to_cover_input(Conv("conv2", 16, 32, kernel=4, stride=2), grid_shape)]


def _pad_to_cover_input(conv: Conv, input_shape: tuple[int, int]) -> Conv:
    """Return `conv` with the minimum padding at which its stride skips no row or column."""
    padding = next(
        padding
        for padding in range(conv.stride)
        if all((side + 2 * padding - conv.kernel) % conv.stride <= padding for side in input_shape)
    )
    return replace(conv, padding=padding)


def _create_encoder(
    input_format: Input, convs: Sequence[Conv], output_size: int, normalize: bool
) -> list[Layer]:
    shape = input_format.network_shape
    for conv in convs:
        shape = (conv.outputs, *map(conv.output_side, shape[1:]))
    return [*convs, Dense("fc1", prod(shape), output_size, normalize)]
