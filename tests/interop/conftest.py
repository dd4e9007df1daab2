import logging

import pytest


@pytest.fixture
def said(caplog):
    """All that jaxgate has logged so far, as `said.text`."""
    caplog.set_level(logging.INFO, "jaxgate")
    return caplog
