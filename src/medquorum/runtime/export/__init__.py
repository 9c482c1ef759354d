"""A saved model as an ONNX file. Nothing imports this package until one is asked for."""

from importlib.util import find_spec

from medquorum.errors import InputError

if not find_spec("onnx"):
    raise InputError('exporting needs onnx, which is not installed.\nRun: pip install "medquorum[onnx]"')
