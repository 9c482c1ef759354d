"""PyTorch models. Nothing imports this package until a study or a prediction needs it."""

from importlib.util import find_spec

from medquorum.errors import InputError

if not find_spec("torch"):
    raise InputError(
        'this model needs PyTorch, which is not installed.\nRun: pip install "medquorum[imaging]"'
    )
