"""Models from the Hugging Face hub."""

import os

import pytest


def require_pretrained(name):
    """CI must run the real model. Elsewhere, having no way to get it is a reason to skip."""
    try:
        import transformers

        transformers.AutoConfig.from_pretrained(name)
    except (ImportError, OSError) as error:
        if os.environ.get("CI"):
            raise
        pytest.skip(f"{name} is out of reach: {error}")
