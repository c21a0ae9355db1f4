"""Observation normalisation: affine scaling, Fourier features and one-hot encoding."""

from abc import ABC, abstractmethod

import msgspec
import numpy as np
import torch
from torch import Tensor, nn

from everlearn.core.formats import Input

# Fitted vectors are nearly linear within this many standard deviations, and logarithmic beyond.
_LINEAR_RANGE = 3.0
_STD_PER_RANGE = 1 / 16
_MAX_STD_INFLATION = 8
# Within these limits a feature keeps its warm-up statistics, so that ordinary inputs do not drift.
_MAX_STD_RATIO = 3
_MAX_MEAN_SHIFT = 2
_COPIED_STATISTICS_TOLERANCE = 4
# In standard deviations. The start of an episode can lie nearly this far from its task's mean.
_MAX_COPIED_MEAN_SHIFT = 5
_MAX_CONSTANT_SHIFT = 0.1
_WAVELENGTHS = (128, 64, 32)
_BYTE_SCALE = 64
_MAX_FOURIER_INPUT_SIZE = 512


class Normalizer(nn.Module, ABC):
    """Converts a batch of one raw input to a network input.

    Its buffers have a batch axis of length one, so that they broadcast when stacked by seed.
    """

    follows_moments = False

    @abstractmethod
    def forward(self, raw: Tensor, image_dtype: torch.dtype) -> Tensor:
        """Return the normalised batch in float32, or in `image_dtype` for uint8 images."""

    def fit_statistics(self, batch: np.ndarray) -> None:
        """Fit the mean and scale to `batch`, if the normaliser has any."""

    def follow_moments(
        self,
        mean: np.ndarray,
        variance: np.ndarray,
        is_followed: np.ndarray,
        rate: float = 1.0,
    ) -> None:
        """Refit the entries of `is_followed`, after adding those that are far from their moments.

        A `rate` below one is for statistics that were copied with weights. They are kept
        unless they are very far off, and then move only that fraction of the way.
        It does nothing unless `follows_moments` is true.
        """

    def align_means(self, batch: np.ndarray) -> bool:
        """Centre on `batch` the copied entries whose value in it is unfamiliar; return if any is.

        The copied weights then see typical values, where they would have to extrapolate.
        It does nothing unless `follows_moments` is true.
        """
        return False

    def copy_statistics(self, index: int, source: "Normalizer", source_index: int) -> None:
        """Copy the statistics of one entry, or of a whole image, if `source` is compatible."""

    def get_raw_mean(self) -> np.ndarray | None:
        """Return the raw values that are mapped to zero, or None if there are none."""
        return None


def create_normalizer(input_format: Input, fitted: bool, use_fourier_features: bool) -> Normalizer:
    """Return an input's normaliser, which scales by the declared bounds until it is fitted."""
    if use_fourier_features and get_fourier_input_format(input_format) != input_format:
        return _FourierFeatures(input_format)
    if input_format.kind == "categories":
        return _OneHotEncoder(input_format)
    return _AffineNormalizer(input_format, fitted)


def get_fourier_input_format(input_format: Input) -> Input:
    """Return an input's format with Fourier features, which only small uint8 vectors get.

    Byte vectors such as Atari RAM encode positions, of which often only a narrow range matters.
    A network learns such ranges much faster from sines and cosines than from the linear value.
    """
    if (
        input_format.kind != "vector"
        or input_format.dtype != "uint8"
        or input_format.size > _MAX_FOURIER_INPUT_SIZE
    ):
        return input_format
    if max(high or 0 for high in input_format.high) < max(_WAVELENGTHS):
        return input_format
    return msgspec.structs.replace(
        input_format, shape=(input_format.size * (1 + 2 * len(_WAVELENGTHS)),)
    )


class _AffineNormalizer(Normalizer):
    centre: Tensor
    gain: Tensor

    def __init__(self, input_format: Input, fitted: bool) -> None:
        super().__init__()
        self._format = input_format
        self._is_byte_image = input_format.kind == "image" and input_format.dtype == "uint8"
        self._uses_symlog = self.follows_moments = fitted and input_format.kind == "vector"
        # A large offset must be removed before the cast to float32 loses the low digits.
        needs_float64 = input_format.dtype in ("float64", "int32", "int64", "uint32", "uint64")
        dtype = torch.float64 if needs_float64 else torch.float32
        mean = torch.zeros(1, *input_format.shape, dtype=dtype)
        if input_format.kind == "image":
            mean = mean.contiguous(memory_format=torch.channels_last)
        self.register_buffer("centre", mean)
        self.register_buffer("gain", torch.ones(1, len(input_format.low), dtype=dtype))

        low, high = np.array(input_format.low, float), np.array(input_format.high, float)
        # A missing bound is NaN. Equal bounds are often placeholders, as for Meta-World's goal.
        self._is_signed = ~((low >= 0) | (high <= 0)) | (low == high)
        self._range = np.where(high > low, high - low, np.nan)
        if input_format.dtype in ("uint8", "bool"):
            self._set_statistics(np.zeros(1), np.nan_to_num(self._range, nan=1))
        else:
            self._set_statistics(
                np.nan_to_num((low + high) / 2), np.nan_to_num(self._range / 2, nan=1)
            )

    def forward(self, raw: Tensor, image_dtype: torch.dtype) -> Tensor:
        if self._is_byte_image:
            # Images are large, so minimise the number of passes over them.
            x = raw.to(image_dtype, copy=True)
            gain = self.gain.to(image_dtype)
            return torch.addcmul((self.centre * -gain).to(image_dtype), x, gain, out=x)
        x = (raw.to(self.centre.dtype) - self.centre).mul_(self.gain)
        if self._uses_symlog:
            x = x.abs().log1p_().copysign_(x).mul_(_LINEAR_RANGE)
        return x.float()

    def fit_statistics(self, batch: np.ndarray) -> None:
        if self._format.kind == "image" and self._format.dtype == "bool":
            return  # Binary object planes are sparse, and centring would depend on position.
        mean = batch.mean(axis=0, dtype=np.float64)
        variance = sum(np.square(row - mean) for row in batch) / len(batch)
        std = self._compute_std(mean, np.asarray(variance))
        if self._is_byte_image:  # Integer means and a power-of-two scale are exact in bfloat16.
            mean, std = mean.round(), 2 ** np.log2(std).round()
        if self._uses_symlog:
            # Zero is often an equilibrium. An offset from a short warm-up would bias the policy.
            mean = np.where((np.abs(mean) < std) & self._is_signed, 0, mean)
        self._set_statistics(mean, std)

    def follow_moments(
        self,
        mean: np.ndarray,
        variance: np.ndarray,
        is_followed: np.ndarray,
        rate: float = 1.0,
    ) -> None:
        std = self._compute_std(mean, variance)
        current_mean, current_std = self.get_raw_mean(), self._get_std()
        is_copied = rate < 1
        tolerance = _COPIED_STATISTICS_TOLERANCE if is_copied else 1
        is_followed |= std > _MAX_STD_RATIO * tolerance * current_std
        # A feature that varied in the source may only be waiting for the policy to move it.
        can_shrink = (variance > 0) & self._has_fallback_std() if is_copied else True
        is_followed |= (current_std > _MAX_STD_RATIO * tolerance * std) & can_shrink
        is_followed |= np.abs(mean - current_mean) > _MAX_MEAN_SHIFT * tolerance * current_std
        if is_copied:
            mean = current_mean + rate * (mean - current_mean)
            std = current_std * (std / current_std) ** rate
        self._set_statistics(
            np.where(is_followed, mean, current_mean), np.where(is_followed, std, current_std)
        )

    def align_means(self, batch: np.ndarray) -> bool:
        if not self.follows_moments:
            return False
        mean, current_mean = batch.mean(axis=0, dtype=np.float64), self.get_raw_mean()
        std = self._get_std()
        # Any other value of a constant is unfamiliar.
        max_shift = np.where(self._has_fallback_std(), _MAX_CONSTANT_SHIFT, _MAX_COPIED_MEAN_SHIFT)
        is_shifted = np.abs(mean - current_mean) > max_shift * std
        self.centre.copy_(torch.from_numpy(np.where(is_shifted, mean, current_mean)))
        return bool(is_shifted.any())

    def _get_std(self) -> np.ndarray:
        return np.asarray(1 / _LINEAR_RANGE / self.gain[0].numpy(force=True).astype(float))

    def _has_fallback_std(self) -> np.ndarray:
        """Return whether each entry was constant when it was fitted."""
        fallback_std = self._compute_fallback_std(np.abs(self.get_raw_mean()))
        return np.asarray(np.isclose(self._get_std(), fallback_std, rtol=1e-4, atol=0))

    def _compute_fallback_std(self, mean_magnitude: np.ndarray) -> np.ndarray:
        return np.where(np.isnan(self._range), np.maximum(mean_magnitude, 1), self._range / 2)

    def _compute_std(self, mean: np.ndarray, variance: np.ndarray) -> np.ndarray:
        if self._format.kind == "image":
            # One scale for the whole image avoids amplifying pixels that rarely change.
            variance, mean_magnitude = np.mean(variance, keepdims=True).ravel(), np.abs(mean).max()
        else:
            mean_magnitude = np.abs(mean)
        std = np.sqrt(variance)
        is_constant = std <= 1e-12 * mean_magnitude
        if self._format.kind == "vector":
            # Warm-up data underestimates the range, and declared bounds overestimate it.
            prior_std = np.nan_to_num(self._range) * _STD_PER_RANGE
            std = np.clip(prior_std, std, _MAX_STD_INFLATION * std)
        return np.where(is_constant, self._compute_fallback_std(mean_magnitude), std)

    def copy_statistics(self, index: int, source: Normalizer, source_index: int) -> None:
        if not isinstance(source, _AffineNormalizer) or source._uses_symlog != self._uses_symlog:
            return
        if self._format.kind == "image":
            self.load_state_dict(source.state_dict())
        else:
            self.centre[0, index] = source.centre[0, source_index]
            self.gain[0, index] = source.gain[0, source_index]

    def get_raw_mean(self) -> np.ndarray:
        return self.centre[0].cpu().numpy()

    def _set_statistics(self, mean: np.ndarray, std: np.ndarray) -> None:
        self.centre.copy_(torch.from_numpy(mean))
        self.gain.copy_(torch.from_numpy(1 / std / (_LINEAR_RANGE if self._uses_symlog else 1)))


class _FourierFeatures(Normalizer):
    """Encodes each byte as its scaled value, sines and cosines, minus their mean."""

    table: Tensor
    centre: Tensor

    def __init__(self, input_format: Input) -> None:
        super().__init__()
        values = torch.arange(256.0)[:, None]
        angles = 2 * torch.pi * values / torch.tensor(_WAVELENGTHS)
        table = torch.cat([values / _BYTE_SCALE, angles.sin(), angles.cos()], 1)
        self.register_buffer("table", table, persistent=False)
        self.register_buffer("centre", torch.zeros(1, get_fourier_input_format(input_format).size))

    def forward(self, raw: Tensor, image_dtype: torch.dtype) -> Tensor:
        return nn.functional.embedding(raw.int(), self.table).flatten(-2) - self.centre

    def fit_statistics(self, batch: np.ndarray) -> None:
        self.centre += self(torch.from_numpy(batch).to(self.centre.device), torch.float32).mean(0)

    def copy_statistics(self, index: int, source: Normalizer, source_index: int) -> None:
        if isinstance(source, _FourierFeatures):
            self._get_means_by_entry()[index] = source._get_means_by_entry()[source_index]

    def get_raw_mean(self) -> np.ndarray:
        return (self._get_means_by_entry()[:, 0] * _BYTE_SCALE).cpu().numpy()

    def _get_means_by_entry(self) -> Tensor:
        return self.centre.view(-1, self.table.shape[1])


class _OneHotEncoder(Normalizer):
    entries: Tensor
    values: Tensor

    def __init__(self, input_format: Input) -> None:
        super().__init__()
        counts = input_format.category_counts
        values = [
            torch.arange(count) + int(low or 0)
            for count, low in zip(counts, input_format.low, strict=True)
        ]
        entries = torch.arange(len(counts)).repeat_interleave(torch.tensor(counts))
        self.register_buffer("entries", entries, persistent=False)
        self.register_buffer("values", torch.cat(values), persistent=False)

    def forward(self, raw: Tensor, image_dtype: torch.dtype) -> Tensor:
        return (raw.index_select(-1, self.entries) == self.values).float()
