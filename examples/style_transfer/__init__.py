"""IEBN's style-transfer experiment. Run `python -m examples.style_transfer --help` in a clone."""
