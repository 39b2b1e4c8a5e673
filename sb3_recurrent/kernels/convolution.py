"""Three convolutions with ReLU on images of bytes, as in SB3's `NatureCNN`, and their gradients.

A layer's output is a matrix `[pixels, channels]`: its patches times its weights. The patches are never copied out. Entry `k`
of patch `p` lies at `corners[p] + taps[k]` in the layer's input, and the product reads it there. With the two tables swapped,
the same product gives the weights' gradient. A few images at a time pass through all layers, while they are in the cache.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic
from numpy import ndarray
from numpy.lib.stride_tricks import as_strided

from sb3_recurrent.kernels.arrays import check_fit
from sb3_recurrent.kernels.compiler import BLOCKS, INDICES, MATRIX, VECTOR, compiled
from sb3_recurrent.kernels.products import to_panels
from sb3_recurrent.kernels.tiles import PANEL, REGISTER_WIDTH

Arrays = tuple[ndarray, ...]

_BLOCK = 4  # Images.
_TILE_ROWS = 8 if REGISTER_WIDTH == 16 else 3
_BLOCK_DEPTH = 160
_PER_255, _ZERO = np.float32(1 / 255), np.float32(0)
_IMAGES = numba.uint8[:, ::1]
_TABLES, _MATRICES, _VECTORS, _PANELS = (numba.types.UniTuple(kind, 3) for kind in (INDICES, MATRIX, VECTOR, BLOCKS))


@intrinsic
def _add_tile(
    typing_context: Any, out: Any, out_rows: Any, left: Any, left_rows: Any, n_rows: Any, steps: Any, depth: Any,
    right: Any, stride: Any,
) -> tuple[Any, Callable[..., None]]:  # fmt: skip
    """Add up to `_TILE_ROWS` rows of one panel, summing in registers. The arrays are given by their addresses."""

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Sequence[ir.Value]) -> None:
        out, out_rows, left, left_rows, n_rows, steps, depth, right, stride = arguments
        number, vector, index = ir.FloatType(), ir.VectorType(ir.FloatType(), REGISTER_WIDTH), cgutils.intp_t
        out, left, right = (builder.inttoptr(address, number.as_pointer()) for address in (out, left, right))
        rows, columns = range(_TILE_ROWS), range(0, PANEL, REGISTER_WIDTH)

        def shifted(pointer: ir.Value, table: ir.Value, at: ir.Value) -> ir.Value:
            return builder.gep(pointer, [builder.load(builder.gep(builder.inttoptr(table, index.as_pointer()), [at]))])

        def vector_at(pointer: ir.Value, column: int) -> ir.Value:
            return builder.bitcast(builder.gep(pointer, [index(column)]), vector.as_pointer())

        # A row beyond the end repeats the first, and is not stored.
        exists = [builder.icmp_signed("<", index(row), n_rows) for row in rows]
        starts = [shifted(left, left_rows, builder.select(exists[row], index(row), index(0))) for row in rows]
        sums = {(row, column): cgutils.alloca_once_value(builder, vector(None)) for row in rows for column in columns}
        with cgutils.for_range(builder, depth) as loop:
            line = builder.gep(right, [builder.mul(loop.index, stride)])
            factors = [builder.load(shifted(start, steps, loop.index)) for start in starts]
            factors = [builder.insert_element(vector(None), factor, cgutils.int32_t(0)) for factor in factors]
            factors = [builder.shuffle_vector(it, it, ir.VectorType(cgutils.int32_t, REGISTER_WIDTH)(None)) for it in factors]
            for column in columns:
                part = builder.load(vector_at(line, column), align=4)
                for row in rows:
                    total, product = sums[row, column], builder.fmul(factors[row], part, flags=["contract"])
                    builder.store(builder.fadd(builder.load(total), product, flags=["contract"]), total)
        for row in rows:
            with builder.if_then(exists[row], likely=True):
                target = shifted(out, out_rows, index(row))
                for column in columns:
                    at = vector_at(target, column)
                    builder.store(builder.fadd(builder.load(at, align=4), builder.load(sums[row, column])), at, align=4)

    return numba.void(*[numba.intp] * 9), generate


@compiled(VECTOR, INDICES, numba.int64[:], VECTOR, INDICES, INDICES, numba.float32[:, :, :])
def _add_product(
    out: ndarray, out_rows: ndarray, out_panels: ndarray, left: ndarray, rows: ndarray, steps: ndarray, panels: ndarray
) -> None:
    """Add `left[rows[i] + steps[k]] * panels[p, k, j]` to `out[out_rows[i] + out_panels[p] + j]`, for all `i, k, p, j`."""
    out_at, out_rows_at, panels_at = np.intp(out.ctypes.data), np.intp(out_rows.ctypes.data), np.intp(panels.ctypes.data)
    left_at, rows_at, steps_at = np.intp(left.ctypes.data), np.intp(rows.ctypes.data), np.intp(steps.ctypes.data)
    n_blocks = -(-len(steps) // _BLOCK_DEPTH)
    for block in range(n_blocks):
        k = len(steps) * block // n_blocks
        depth = len(steps) * (block + 1) // n_blocks - k
        for p in range(len(panels)):
            panel_at = panels_at + p * panels.strides[0] + k * panels.strides[1]
            for i in range(0, len(rows), _TILE_ROWS):
                _add_tile(
                    out_at + 4 * out_panels[p], out_rows_at + 8 * i, left_at, rows_at + 8 * i, len(rows) - i,
                    steps_at + 8 * k, depth, panel_at, panels.strides[1] // 4,
                )  # fmt: skip


@compiled(numba.intp, numba.intp)
def _multiples(count: int, step: int) -> ndarray:
    out = np.empty(count, np.int64)
    for i in range(count):
        out[i] = i * step
    return out


@compiled(numba.intp)
def _zeros(size: int) -> ndarray:
    """Return zeros that start on a cache line."""
    storage = np.zeros(size + 16, np.float32)
    start = np.intp(storage.ctypes.data) // -4 % 16
    return storage[start : start + size]


@compiled(VECTOR, VECTOR, VECTOR)
def _through_relu(dy: ndarray, y: ndarray, d_bias: ndarray) -> None:
    """Turn `dy` into the gradient before the ReLU, and add it up by channel."""
    width = len(d_bias)
    sums = np.zeros(width, np.float32)
    for i in range(len(y)):
        gradient = dy[i]
        dy[i] = _ZERO if y[i] <= 0 else gradient
    pixels = dy.reshape(-1, width)
    for pixel in range(len(pixels)):
        for j in range(width):
            sums[j] += pixels[pixel, j]
    for j in range(width):
        d_bias[j] += sums[j]


@compiled(_IMAGES)
def _scaled(images: ndarray) -> ndarray:
    n_images, size = images.shape
    out = np.empty(n_images * size, np.float32)
    for image in range(n_images):
        target = out[image * size :]
        for i in range(size):
            target[i] = np.float32(images[image, i]) * _PER_255
    return out


@compiled(_IMAGES, _TABLES, _TABLES, _MATRICES, _VECTORS, _MATRICES)
def _forward(images: ndarray, corners: Arrays, taps: Arrays, weights: Arrays, biases: Arrays, outputs: Arrays) -> None:
    panels = to_panels(weights[0].T), to_panels(weights[1].T), to_panels(weights[2].T)
    for first in range(0, len(images), _BLOCK):
        last = min(first + _BLOCK, len(images))
        x = _scaled(images[first:last])
        for layer in range(3):
            y, bias = outputs[layer][first:last].reshape(-1), biases[layer]
            rows = _multiples(len(y) // len(bias), len(bias))
            pixels = y.reshape(-1, len(bias))
            for pixel in range(len(pixels)):
                for j in range(len(bias)):
                    pixels[pixel, j] = bias[j]
            columns = _multiples(len(panels[layer]), PANEL)
            _add_product(y, rows, columns, x, corners[layer][: len(rows)], taps[layer], panels[layer])
            for i in range(len(y)):
                y[i] = _ZERO if y[i] < 0 else y[i]
            x = y


@compiled(_IMAGES, _TABLES, _TABLES, _MATRICES, _MATRICES, MATRIX, _VECTORS, _VECTORS)
def _backward(
    images: ndarray, corners: Arrays, taps: Arrays, weights: Arrays, outputs: Arrays, d_output: ndarray,
    d_weights: Arrays, d_biases: Arrays,
) -> None:  # fmt: skip
    """Add to the gradients. Here the taps go in the order of memory, so that a panel of them is contiguous."""
    panels = to_panels(weights[1]), to_panels(weights[2])
    for first in range(0, len(images), _BLOCK):
        last = min(first + _BLOCK, len(images))
        dy = d_output[first:last].reshape(-1)
        for layer in range(2, -1, -1):
            y, d_bias = outputs[layer][first:last].reshape(-1), d_biases[layer]
            width = len(d_bias)
            rows = _multiples(len(y) // width, width)
            _through_relu(dy, y, d_bias)
            x = outputs[layer - 1][first:last].reshape(-1) if layer else _scaled(images[first:last])
            patches, entries = corners[layer][: len(rows)], taps[layer]
            by_panel = as_strided(dy, (width // PANEL, len(rows), PANEL), (4 * PANEL, 4 * width, 4))
            columns = _multiples(width // PANEL, PANEL)
            _add_product(d_weights[layer], _multiples(len(entries), width), columns, x, entries, patches, by_panel)
            if layer:
                dx = _zeros(len(x))
                _add_product(dx, patches, entries[::PANEL], dy, rows, _multiples(width, 1), panels[layer - 1])
                dy = dx


def _sides_in_use(height: int, width: int, layers: Sequence[tuple[int, int, int]]) -> list[ndarray]:
    """Return the height and width of each layer's output, without the last pixels where the next layer's stride skips them."""
    sides = [np.array([height, width])]
    for _, size, stride in layers:
        sides[0] = (sides[0] - size) // stride + 1
    for _, size, stride in layers[:0:-1]:
        sides.insert(0, (sides[0] - 1) * stride + size)
    return sides


class Convolutions:
    """The three layers for one shape and layout of images. Each layer's number of channels is a multiple of `PANEL`."""

    def __init__(self, image_shape: Sequence[int], channels_last: bool, layers: Sequence[tuple[int, int, int]]) -> None:
        """`image_shape` is `[C, H, W]`, however it lies in memory. A layer is given by its channels, size and stride."""
        self.image_shape, self.weight_shapes, self.output_sizes = tuple(image_shape), [], []
        self._axes = (0, 2, 3, 1) if channels_last else (0, 1, 2, 3)
        corners: list[ndarray] = []
        taps: list[ndarray] = []
        n_channels, height, width = image_shape
        for (n_filters, size, stride), (n_rows, n_columns) in zip(layers, _sides_in_use(height, width, layers), strict=True):
            places: ndarray = np.arange(_BLOCK * n_channels * height * width, dtype=np.int64)
            if channels_last or corners:
                places = places.reshape(_BLOCK, height, width, n_channels).transpose(0, 3, 1, 2)
            places = places.reshape(_BLOCK, n_channels, height, width)
            corners.append(places[:, 0, : n_rows * stride : stride, : n_columns * stride : stride].flatten())
            taps.append(places[0, :, :size, :size].flatten())
            self.weight_shapes.append((n_filters, n_channels, size, size))
            n_channels, height, width = n_filters, n_rows, n_columns
            self.output_sizes.append(int(height * width * n_channels))
        self._corners, self._taps = tuple(corners), tuple(taps)

    def forward(self, images: ndarray, weights: Arrays, biases: Arrays, outputs: Arrays) -> None:
        """Write each layer's output `[N, pixels * channels]`."""
        self._check(images, weights, outputs)
        check_fit([bias.shape for bias in biases] == [shape[:1] for shape in self.weight_shapes])
        _forward(
            self._rows(images), self._corners, self._taps, tuple(it.reshape(len(it), -1) for it in weights), biases, outputs
        )

    def backward(self, images: ndarray, weights: Arrays, outputs: Arrays, d_output: ndarray) -> list[ndarray]:
        """Return the gradients of the weights, and then of the biases. It overwrites `d_output`, the last output's."""
        self._check(images, weights, outputs)
        check_fit(d_output.shape == outputs[-1].shape)
        orders = [taps.argsort() for taps in self._taps]
        taps = tuple(map(np.take, self._taps, orders))
        sorted_weights = tuple(it.reshape(len(it), -1).take(order, 1) for it, order in zip(weights, orders, strict=True))
        d_weights, d_biases = (tuple(_zeros(size(it)) for it in weights) for size in (np.size, len))
        _backward(self._rows(images), self._corners, taps, sorted_weights, outputs, d_output, d_weights, d_biases)
        by_tap = (it.reshape(len(order), -1)[order.argsort()] for it, order in zip(d_weights, orders, strict=True))
        return [*(it.T.copy().reshape(shape) for it, shape in zip(by_tap, self.weight_shapes, strict=True)), *d_biases]

    def _rows(self, images: ndarray) -> ndarray:
        return np.ascontiguousarray(images.transpose(self._axes)).reshape(len(images), math.prod(self.image_shape))

    def _check(self, images: ndarray, weights: Arrays, outputs: Arrays) -> None:
        check_fit(images.shape[1:] == self.image_shape and [weight.shape for weight in weights] == self.weight_shapes)
        check_fit([output.shape for output in outputs] == [(len(images), size) for size in self.output_sizes])
