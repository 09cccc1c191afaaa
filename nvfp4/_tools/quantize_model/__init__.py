"""`nvfp4 quantize`: from a 16-bit model to an NVFP4 checkpoint."""

from .command import run

__all__ = ["run"]
