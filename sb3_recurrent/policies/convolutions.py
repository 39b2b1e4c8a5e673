"""A policy's features, with the convolutions of SB3's `NatureCNN` in compiled code. They read the images' own bytes."""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any

import numpy as np
import torch
from numpy import ndarray
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.torch_layers import NatureCNN
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from sb3_recurrent.hooks import has_hooks
from sb3_recurrent.kernels import load_compiled, run_jobs
from sb3_recurrent.kernels.autograd import as_arrays
from sb3_recurrent.stock import has_stock_methods, is_all_stock, is_unpatched

_STOCK_MODULES = [nn.Conv2d, nn.ReLU] * 3 + [nn.Flatten]
_STOCK_LAYERS = ((32, 8, 4), (64, 4, 2), (64, 3, 1))  # Channels, size and stride.


def convolved_features(policy: Any) -> Callable[[Any], tuple[Tensor, Tensor]]:
    """Return a function that does what `policy.extract_feature_pair` does, while the policy's modules stay as they are."""
    if not _stock_extractors(policy):
        return policy.extract_feature_pair
    adapter = policy.observation_adapter
    is_stock = is_all_stock(adapter) and all(map(is_unpatched, (NatureCNN, *_STOCK_MODULES)))
    if is_stock and adapter.normalize_images and is_image_space(adapter.space):
        return partial(_features, policy)
    return policy.extract_feature_pair


def _features(policy: Any, obs: Tensor) -> tuple[Tensor, Tensor]:
    extractors = _stock_extractors(policy)  # A callback may have changed them.
    are_images = obs.is_cpu and obs.dtype is torch.uint8 and obs.shape[1:] == policy.observation_adapter.space.shape
    if not (extractors and are_images and len(obs) and _beats_torch()):
        return policy.extract_feature_pair(obs)
    features = [linear(_ConvolutionsFunction.apply(obs, *parameters)) for parameters, linear in extractors]
    return features[0], features[-1]


def _stock_extractors(policy: Any) -> list[tuple[list[Tensor], nn.Module]]:
    """Return the convolutions' parameters and the rest of each extractor, or nothing unless all are stock."""
    if not has_stock_methods(policy, "extract_features", "extract_feature_pair"):
        return []
    shared = policy.share_features_extractor
    found = []
    for extractor in [policy.features_extractor] if shared else [policy.pi_features_extractor, policy.vf_features_extractor]:
        if type(extractor) is not NatureCNN or has_hooks(extractor) or not (parameters := _stock_parameters(extractor.cnn)):
            return []
        found.append((parameters, extractor.linear))
    return found  # type: ignore[return-value]


def _stock_parameters(cnn: Any) -> list[Tensor]:
    """Return the three weights and then the three biases, or nothing unless the layers are as `NatureCNN` makes them."""
    if type(cnn) is not nn.Sequential or list(map(type, cnn)) != _STOCK_MODULES or any(map(has_hooks, (cnn, *cnn))):
        return []
    first, _, second, _, third, _, flatten = cnn
    layers: list[Any] = [first, second, third]
    parameters = [layer.weight for layer in layers] + [layer.bias for layer in layers]
    for layer, weight, (n_channels, size, stride) in zip(layers, parameters, _STOCK_LAYERS, strict=False):
        found = (len(weight), weight.shape[2:], layer.stride, layer.padding, layer.dilation, layer.groups)
        if found != (n_channels, (size, size), (stride, stride), (0, 0), (1, 1), 1):
            return []
    are_readable = all(it is not None and it.is_cpu and it.dtype is torch.float32 for it in parameters)
    return parameters if are_readable and (flatten.start_dim, flatten.end_dim) == (1, -1) else []


def _beats_torch() -> bool:
    """Return whether the kernel is known to be faster: on x86 with vector extensions, where it has all of torch's threads."""
    n_threads = torch.get_num_threads()
    if torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512") or n_threads > 2:
        return False
    has_threads = n_threads == 1 or ((threads := load_compiled("threads")) and threads.can_borrow())
    return bool(has_threads and load_compiled("convolution"))


@lru_cache(maxsize=8)
def _convolutions(image_shape: Sequence[int], channels_last: bool) -> Any:
    return load_compiled("convolution").Convolutions(image_shape, channels_last, _STOCK_LAYERS)


class _ConvolutionsFunction(torch.autograd.Function):
    """`extractor.cnn(images / 255)`. The kernel has the channels last, and torch has them first."""

    @staticmethod
    def forward(ctx: Any, images: Tensor, *parameters: Tensor) -> Tensor:
        ctx.layers = layers = _convolutions(images.shape[1:], images.stride(1) == 1)
        outputs = [_empty(len(images), size) for size in layers.output_sizes]
        ctx.save_for_backward(images, *parameters[:3], *outputs)
        pixels, weights, biases, arrays = (
            images.numpy(),
            as_arrays(parameters[:3]),
            as_arrays(parameters[3:]),
            as_arrays(outputs),
        )
        shares = _halves(len(images)) if torch.get_num_threads() > 1 else [slice(None)]
        run_jobs([partial(layers.forward, pixels[share], weights, biases, _cut(arrays, share)) for share in shares])
        return torch.from_numpy(_transposed(arrays[-1], -1, len(biases[-1])))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        images, *saved = ctx.saved_tensors
        pixels, weights, outputs = images.numpy(), as_arrays(saved[:3]), as_arrays(saved[3:])
        d_output = _transposed(gradient.numpy(), len(weights[-1]), -1)
        # In halves even on one thread, so that the sums do not depend on the number of threads.
        halves = _halves(len(images))
        sums = run_jobs([partial(ctx.layers.backward, pixels[it], weights, _cut(outputs, it), d_output[it]) for it in halves])
        return None, *(torch.from_numpy(sum(parts)) for parts in zip(*sums, strict=True))


def _empty(n_rows: int, width: int) -> Tensor:
    """Return a matrix that starts on a cache line. torch's own aligned blocks leave gaps that glibc cannot use again."""
    storage = np.empty(n_rows * width + 16, np.float32)
    start = storage.ctypes.data // -4 % 16
    return torch.from_numpy(storage[start : start + n_rows * width].reshape(n_rows, width))


def _transposed(rows: ndarray, *shape: int) -> ndarray:
    """Return a copy in which each row, seen as a matrix of this shape, is transposed."""
    return rows.reshape(len(rows), *shape).swapaxes(1, 2).copy().reshape(rows.shape)


def _halves(n_images: int) -> list[slice]:
    middle = n_images // 2
    return [slice(middle), slice(middle, None)] if middle else [slice(None)]


def _cut(arrays: Sequence[ndarray], rows: slice) -> tuple[ndarray, ...]:
    return tuple(array[rows] for array in arrays)
