"""What kind of picture one is, and whether it was made from another."""

import functools

import numpy as np
from PIL import Image, ImageOps

SIDE_SEEN = 64
_CELLS, _CELL = 4, 8
# In a mask, a few colours cover all but the edges that a resizing or a JPEG has blurred.
_COLOURS_OF_A_MASK, _SHARE_OF_THOSE = 6, 0.93
_SHARE_IN_A_PHOTOGRAPH = 0.75
_LEVELS_OF_A_MARK = 24
# Nine in ten of CIFAR's photographs have more texture than this.
_SMOOTH = 0.033


def _thumbnail(image: Image.Image, in_grey: bool) -> np.ndarray:
    """(12, 12), or (12, 12, 3) in colour, less its mean."""
    small = np.asarray((image.convert("L") if in_grey else image).resize((12, 12), Image.Resampling.BICUBIC), float)
    return small - small.mean()


def _by_cell(pixels: np.ndarray) -> np.ndarray:
    """From (side, side, ...) to (cells, pixels of a cell, ...)."""
    rest = pixels.shape[2:]
    return pixels.reshape(_CELLS, _CELL, _CELLS, _CELL, *rest).swapaxes(1, 2).reshape(_CELLS**2, _CELL**2, *rest)


class Look:
    """A small summary of an RGB picture. `side` is the short side of its file."""

    def __init__(self, image: Image.Image, side: int) -> None:
        self.side = side
        pixels = np.asarray(image.resize((SIDE_SEEN,) * 2, Image.Resampling.NEAREST)).reshape(-1, 3)
        # A mask of class numbers is nearly black, so the steps are of its own range.
        steps = pixels // max(1, int(pixels.max()) // 32) @ [1, 2**8, 2**16]
        counts = np.sort(np.unique(steps, return_counts=True)[1])
        self.is_grey = bool(np.ptp(pixels, axis=1).max() <= 2)
        flat_share = counts[-_COLOURS_OF_A_MASK:].sum() / len(pixels)
        self.is_flat, self.is_rich = bool(flat_share >= _SHARE_OF_THOSE), bool(flat_share < _SHARE_IN_A_PHOTOGRAPH)
        self.is_blank, self._colour_count = len(counts) == 1, len(counts)
        square = ImageOps.fit(image, (min(image.size),) * 2)
        self._views = [each.resize((24, 24), Image.Resampling.BICUBIC) for each in (image, square)]
        self._colours = np.asarray(image.resize((_CELLS * _CELL,) * 2, Image.Resampling.BICUBIC), float)

    @functools.cached_property
    def _detail(self) -> np.ndarray:
        """(side, side): each pixel's grey, less the mean of its four neighbours'."""
        grey = np.pad(self._colours.mean(2), 1, mode="edge")
        return grey[1:-1, 1:-1] - (grey[:-2, 1:-1] + grey[2:, 1:-1] + grey[1:-1, :-2] + grey[1:-1, 2:]) / 4

    @property
    def _texture(self) -> float:
        """Its median fine detail, off any plain background, against its contrast. A depth map or a matte has little."""
        detail = np.abs(self._detail[self._detail != 0])
        return float(np.median(detail) / self._colours.mean(2).std()) if len(detail) else 0.0

    def is_flat_beside(self, other: "Look") -> bool:
        """Whether it is flat and the other is not. A small scan on black is flat too, but has far more tones."""
        has_fewer_tones = not self.is_blank and self._colour_count <= 3 and other._colour_count >= 16
        return self.is_flat and (not other.is_flat or has_fewer_tones)

    def is_smooth_beside(self, other: "Look") -> bool:
        """Whether it lacks the texture that the other, a photograph, has. A mask's hard edges are no texture."""
        return not other.is_flat and self.side >= other.side and self._texture < min(_SMOOTH, other._texture / 2)

    def _adjustments(self) -> np.ndarray:
        """(pixels, terms), of which a version with other tones or sharpness, or a slight shift or zoom, is a sum."""
        colours, places = self._colours, np.linspace(-1, 1, len(self._colours))
        down, across = np.gradient(colours, axis=(0, 1))
        curvature = np.gradient(down, axis=0) + np.gradient(across, axis=1)
        zoom = down * places[:, None, None], across * places[:, None]
        terms = np.dstack(
            [np.ones(colours.shape[:2]), colours, colours**2, down, across, *zoom, curvature, self._detail]
        )
        return terms.reshape(-1, terms.shape[2])

    def repeats(self, other: "Look") -> bool:
        """Whether it shows all of the other, or its central square, in its colours or in grey. A smaller copy differs
        more. At one size the test is strict, since two garments can be much alike."""
        is_smaller = self.side < other.side
        tolerance = 0.2 if is_smaller else 0.05
        for views in zip(self._views, other._views, strict=True):
            own, theirs = (_thumbnail(view, self.is_grey or is_smaller) for view in views)
            if np.linalg.norm(own - theirs) < tolerance * np.linalg.norm(own - own.mean((0, 1))):
                return True
        return False

    def added_colour(self, other: "Look") -> float | None:
        """Where it is the other with something laid over a part: how much more saturated it is there, in levels. None
        for another scene, and for a version whose tones or noise differ everywhere."""
        own, theirs = _by_cell(self._detail), _by_cell(other._detail)
        likeness = (own * theirs).sum(1) / (np.linalg.norm(own, axis=1) * np.linalg.norm(theirs, axis=1) + 1e-6)
        if (likeness > 0.85).sum() < 2:
            return None
        colours, terms = self._colours.reshape(-1, 3), other._adjustments()
        is_unclipped = ((colours > 0) & (colours < 255)).all(1)
        adjusted = terms @ np.linalg.lstsq(terms[is_unclipped], colours[is_unclipped])[0]
        error = np.linalg.norm(colours - adjusted.clip(0, 255), axis=1)
        by_cell = np.sqrt((_by_cell(error.reshape(self._detail.shape)) ** 2).mean(1))
        if by_cell.max() < max(_LEVELS_OF_A_MARK, 1.5 * by_cell.min()):
            return None
        saturation = np.ptp(colours, axis=1) - np.ptp(other._colours, axis=2).flatten()
        return float(saturation[error >= _LEVELS_OF_A_MARK].mean())
