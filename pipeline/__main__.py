import sys

from pipeline.cli.main import console_script

sys.exit(console_script())
