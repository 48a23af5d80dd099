import sys

from trainer.cli import run
from trainer.utils.bootstrap import ignore_decoder_warnings

ignore_decoder_warnings()
sys.exit(run())
