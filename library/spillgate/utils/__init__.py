"""What vLLM's examples import from here."""

from spillgate.utils.argparse_utils import FlexibleArgumentParser

__all__ = ["FlexibleArgumentParser"]
