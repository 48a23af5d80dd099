"""Progress reports, for the `progress` argument of the Python API."""

from trainer.utils.progress import SILENT, Progress, TerminalProgress

__all__ = ["SILENT", "Progress", "TerminalProgress"]
