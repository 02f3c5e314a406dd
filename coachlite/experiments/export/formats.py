"""The file formats: writing a `PolicyGraph`, recognising an earlier export, and running the file."""

import json
import logging
import os
from abc import ABC, abstractmethod
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from coachlite.errors import PresetError, import_extra
from coachlite.runs.files import NO_ROOM, write_bytes

Arrays = dict[str, np.ndarray]
Runner = Callable[[Arrays], Arrays]

# The name of the network output that the action is chosen from. Only the export's check reads this output.
PREDICTION = "prediction"
_OPSET = 17
_MAKER = "coachlite"


class Format(ABC):
    title: str
    runs_in_tensorflow = False

    @abstractmethod
    def may_replace(self, path: Path) -> bool:
        """Returns whether `path` holds only an earlier export, and so is safe to overwrite."""

    @abstractmethod
    def write(self, graph: Any, metadata: dict[str, Any], path: Path) -> None: ...

    @abstractmethod
    def load(self, path: Path) -> Runner:
        """Loads the file as a function of its inputs. The function returns the outputs, plus `PREDICTION`."""


class ONNX(Format):
    title = "ONNX"

    def __init__(self) -> None:
        os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # otherwise ONNX Runtime sends usage data over the network
        self._onnx, self._runtime = _onnx_extra("onnx"), _onnx_extra("onnxruntime")

    def may_replace(self, path: Path) -> bool:
        from google.protobuf.message import DecodeError

        if not path.is_file() or path.stat().st_size > self._onnx.checker.MAXIMUM_PROTOBUF:
            return False
        try:
            return self._onnx.load_from_string(path.read_bytes()).producer_name == _MAKER
        except DecodeError:
            return False

    def write(self, graph: Any, metadata: dict[str, Any], path: Path) -> None:
        converter = _onnx_extra("tf2onnx")
        if not logging.getLogger("coachlite").isEnabledFor(logging.DEBUG):
            # Silence tf2onnx. If it fails to convert an operation, `load` raises an error later.
            logging.getLogger("tf2onnx").setLevel(logging.CRITICAL)
        model, _ = converter.convert.from_function(graph.function, graph.signature, opset=_OPSET)
        model.producer_name, model.producer_version = _MAKER, metadata["coachlite"]
        self._onnx.helper.set_model_props(model, {_MAKER: json.dumps(metadata)})
        interface = graph.interface
        for values, ports in (model.graph.input, interface.inputs), (model.graph.output, interface.outputs):
            del values[:]
            for name, dtype, shape, meaning in ports:
                kind = self._onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
                values.append(
                    self._onnx.helper.make_tensor_value_info(name, kind, ["batch", *shape], meaning)
                )
        write_bytes(path, model.SerializeToString())

    def load(self, path: Path) -> Runner:
        model = self._onnx.load_from_string(path.read_bytes())
        model.graph.output.add(name=PREDICTION)
        try:
            as_written, opened_up = map(self._runtime.InferenceSession, (path, model.SerializeToString()))
        except Exception as error:  # ONNX Runtime's errors have no common base class
            raise PresetError(
                f"The policy cannot be exported to ONNX; try --format savedmodel. ONNX Runtime says: {error}"
            ) from error
        names = [output.name for output in as_written.get_outputs()]

        def run(inputs: Arrays) -> Arrays:
            results = as_written.run(names, inputs) + opened_up.run([PREDICTION], inputs)
            return dict(zip([*names, PREDICTION], results, strict=True))

        return run


def _onnx_extra(module: str) -> Any:
    return import_extra(module, extra="onnx", purpose="Exporting to ONNX")


class SavedModel(Format):
    title = "SavedModel"
    runs_in_tensorflow = True
    _METADATA = Path("assets.extra", f"{_MAKER}.json")
    _FILES = {
        _METADATA,
        *map(Path, ("saved_model.pb", "fingerprint.pb")),
        *(Path("variables", name) for name in ("variables.index", "variables.data-00000-of-00001")),
    }

    def may_replace(self, path: Path) -> bool:
        files = (each.relative_to(path) for each in path.rglob("*") if not each.is_dir())
        is_export = (path / self._METADATA).is_file() and all(file in self._FILES for file in files)
        return is_export or (path.is_dir() and not any(path.iterdir()))

    def write(self, graph: Any, metadata: dict[str, Any], path: Path) -> None:
        import tensorflow as tf

        def giving(*names: str) -> Any:
            def select(*inputs: tf.Tensor) -> dict[str, tf.Tensor]:
                outputs = graph.function(*inputs)
                return {name: outputs[name] for name in names}

            return tf.function(select, input_signature=graph.signature, autograph=False)

        module = tf.Module()
        module.weights = graph.variables
        serving = giving(*(port.name for port in graph.interface.outputs))
        signatures = {"serving_default": serving, PREDICTION: giving(PREDICTION)}
        try:
            tf.saved_model.save(module, str(path), signatures)
        except (tf.errors.OpError, ValueError) as error:
            # TensorFlow drops the errno, so a full disk is recognised by the error's text.
            for number in NO_ROOM:
                if os.strerror(number) in str(error):
                    raise OSError(number, os.strerror(number)) from error
            raise
        (path / self._METADATA).parent.mkdir()
        (path / self._METADATA).write_text(json.dumps(metadata, indent=2), "utf-8")

    def load(self, path: Path) -> Runner:
        import tensorflow as tf

        model = tf.saved_model.load(str(path))

        def run(inputs: Arrays) -> Arrays:
            results = model.signatures["serving_default"](**inputs) | model.signatures[PREDICTION](**inputs)
            return {name: result.numpy() for name, result in results.items()}

        return run


FORMATS: dict[str, type[Format]] = {"onnx": ONNX, "savedmodel": SavedModel}
