"""Frame sinks: a window, or a video file."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path

import numpy as np

from everlearn.core.errors import UsageError, create_unknown_name_error
from everlearn.core.files import create_directory, open_atomically
from everlearn.core.imports import require_extra

FrameSink = Callable[[np.ndarray], bool]
"""Takes an RGB frame, and returns whether the sink is still open."""

_MIN_LONG_SIDE_PIXELS = 400
_ENCODINGS = {
    ".mp4": ("libx264", "yuv420p", {"preset": "veryfast"}),
    ".webm": ("libvpx-vp9", "yuv420p", {"deadline": "realtime"}),
    ".gif": ("gif", "rgb8", {}),
}


@contextmanager
def open_video_file(path: Path, fps: float) -> Iterator[FrameSink]:
    """Open a video with `fps` frames per second. The file is written atomically."""
    if (suffix := path.suffix.lower()) not in _ENCODINGS:
        raise create_unknown_name_error(
            "video extension", path.suffix, _ENCODINGS, "The file name must end with one of these."
        )
    require_extra("video", "Writing a video", "av")
    import av

    codec, pixel_format, options = _ENCODINGS[suffix]
    create_directory(path.parent)
    with open_atomically(path) as file, av.open(file, "w", suffix[1:]) as container:
        video_stream = container.add_stream(
            codec, Fraction(fps).limit_denominator(1000), dict(options)
        )
        assert isinstance(video_stream, av.VideoStream)
        encoder = video_stream.codec_context
        encoder.pix_fmt = pixel_format

        def write_frame(frame: np.ndarray) -> bool:
            frame = _upscale_frame(frame)
            if not encoder.is_open:  # Chroma subsampling needs even dimensions.
                encoder.height, encoder.width = (side + side % 2 for side in frame.shape[:2])
            container.mux(video_stream.encode(av.VideoFrame.from_ndarray(frame, "rgb24")))
            return True

        yield write_frame
        container.mux(video_stream.encode())


@contextmanager
def open_window(title: str, fps: float) -> Iterator[FrameSink]:
    """Open a window that shows `fps` frames per second, until it is closed or Escape is pressed."""
    require_extra("video", "A window", "pygame")
    os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")
    import pygame

    def show_frame(frame: np.ndarray) -> bool:
        surface = pygame.surfarray.make_surface(_upscale_frame(frame).swapaxes(0, 1))
        screen = pygame.display.get_surface()
        if screen is None or screen.get_size() != surface.get_size():
            screen = pygame.display.set_mode(surface.get_size())
            pygame.display.set_caption(title)
        screen.blit(surface, (0, 0))
        pygame.display.flip()
        clock.tick(fps)
        return not any(
            event.type == pygame.QUIT or getattr(event, "key", None) == pygame.K_ESCAPE
            for event in pygame.event.get()
        )

    no_display_message = "There is no display for a window. Write a video instead: --video FILE.mp4"
    try:
        pygame.display.init()
    except pygame.error as error:
        raise UsageError(f"{no_display_message} ({error})") from None
    try:
        # Without a display, SDL silently falls back to an offscreen driver.
        driver = pygame.display.get_driver()
        if driver in ("offscreen", "dummy") and driver != os.environ.get("SDL_VIDEODRIVER"):
            raise UsageError(no_display_message)
        clock = pygame.time.Clock()
        yield show_frame
    finally:
        pygame.display.quit()


def _upscale_frame(frame: np.ndarray) -> np.ndarray:
    """Upscale by an integer factor, which keeps pixels sharp."""
    factor = -(-_MIN_LONG_SIDE_PIXELS // max(frame.shape[:2]))
    return frame.repeat(factor, 0).repeat(factor, 1)
