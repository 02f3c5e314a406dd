"""NumPy functions as TensorFlow operations."""

import contextlib
import enum
import functools
import inspect
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
import tensorflow as tf


def np_function(func: Callable[..., Any] | None = None, output_dtypes: Any = None) -> Any:
    """Makes `func`, which takes and returns ndarrays, callable on tensors eagerly and in graphs.

    `output_dtypes` is a dtype, a nest of dtypes, or a callable that computes them from the dtypes of the
    numeric arguments, in order. By default, the dtypes are inferred from `func`'s first result.
    """
    if func is None:
        return functools.partial(np_function, output_dtypes=output_dtypes)
    if not callable(func):
        raise TypeError(f"np_function takes a function, not {func!r}; give dtypes as output_dtypes=...")
    inferred: dict[Hashable, Any] = {}

    @functools.wraps(func)
    def on_tensors(*args: Any, **kwargs: Any) -> Any:
        call = _Call(func, args, kwargs)
        dtypes = call.declared_dtypes(output_dtypes) if output_dtypes is not None else inferred.get(call.kind)
        if tf.executing_eagerly():
            result = call.on_arrays(*(tensor.numpy() for tensor in call.tensors))
            if dtypes is None:
                dtypes = inferred[call.kind] = _dtypes_of(result)
            outputs = [tf.convert_to_tensor(array) for array in _cast(result, dtypes)]
        else:
            if dtypes is None:
                dtypes = inferred[call.kind] = _dtypes_of(call.probe())
            outputs = tf.numpy_function(
                lambda *arrays: _cast(call.on_arrays(*arrays), dtypes), call.tensors, tf.nest.flatten(dtypes)
            )
        return tf.nest.pack_sequence_as(dtypes, tf.nest.flatten(outputs))

    wrapper = tf.autograph.experimental.do_not_convert(on_tensors)
    # When `tf.function` is given an argument that has `__wrapped__`, it uses the unwrapped function instead.
    del wrapper.__wrapped__
    with contextlib.suppress(ValueError):  # raised for a built-in function that has no signature
        wrapper.__signature__ = inspect.signature(func)
    return wrapper


class _Call:
    """One call's arguments, split into tensors and constants."""

    def __init__(self, func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.func = func
        self.arguments = _canonical(func, args, kwargs)
        self.leaves = tf.nest.flatten(self.arguments)
        self.positions = [index for index, leaf in enumerate(self.leaves) if _is_numeric(leaf)]
        self.tensors = [tf.convert_to_tensor(self.leaves[index]) for index in self.positions]

    def _with(self, replacements: Any) -> Any:
        leaves = list(self.leaves)
        for index, replacement in zip(self.positions, replacements, strict=True):
            leaves[index] = replacement
        return tf.nest.pack_sequence_as(self.arguments, leaves)

    @property
    def kind(self) -> Hashable:
        """The cache key for inferred output dtypes: the arguments' structure, dtypes and constants."""
        structure = repr(tf.nest.map_structure(lambda _: None, self.arguments))
        leaves = tf.nest.flatten(self._with(tensor.dtype for tensor in self.tensors))
        return structure, *((type(leaf), _hashable(leaf)) for leaf in leaves)

    def on_arrays(self, *arrays: Any) -> Any:
        # The arrays are copied, because TensorFlow may pass its own buffers and `func` may write to them.
        args, kwargs = self._with(np.array(array) for array in arrays)
        return self.func(*args, **kwargs)

    def declared_dtypes(self, declared: Any) -> Any:
        if callable(declared) and not isinstance(declared, type):
            parameters = inspect.signature(declared).parameters.values()
            if any(parameter.kind is parameter.VAR_POSITIONAL for parameter in parameters):
                declared = declared(*_input_dtypes(*self.arguments))
            else:
                declared = declared(*_input_dtypes(*self._with_defaults())[: len(parameters)])
        return tf.nest.map_structure(tf.as_dtype, declared)

    def _with_defaults(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        args, kwargs = self.arguments
        try:
            bound = inspect.signature(self.func).bind(*args, **kwargs)
        except ValueError:  # raised for a built-in function that has no signature
            return args, kwargs
        bound.apply_defaults()
        return bound.args, bound.kwargs

    def probe(self) -> Any:
        """Calls the function on zeros to find its output dtypes, since graph tensors have no values."""
        try:
            with np.errstate(all="ignore"):
                return self.on_arrays(*map(_example, self.tensors))
        except Exception as error:
            name = getattr(self.func, "__name__", self.func)
            raise ValueError(
                f"Cannot infer the dtypes that {name} returns: called on zeros, it raised {error!r}. "
                "Pass output_dtypes to np_function."
            ) from error


def _canonical(
    func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Normalises the arguments: makes them positional where possible, and drops those equal to defaults.

    `tf.function` fills in defaults and turns keyword arguments into positional ones. Normalising ensures that
    a call gets the same dtypes with or without `tf.function`.
    """
    try:
        signature = inspect.signature(func)
    except ValueError:  # raised for a built-in function that has no signature
        return args, kwargs
    bound = signature.bind(*args, **kwargs)
    for name, value in reversed(list(bound.arguments.items())):
        parameter = signature.parameters[name]
        default = parameter.default
        if value is default or (type(value) is type(default) and np.isscalar(value) and value == default):
            del bound.arguments[name]
        elif parameter.kind in (parameter.VAR_POSITIONAL, parameter.POSITIONAL_ONLY):
            break  # earlier arguments must stay positional, so none of them can be dropped
    return bound.args, bound.kwargs


def _is_numeric(value: object) -> bool:
    if isinstance(value, bool | str | bytes | enum.Enum):
        return False
    return tf.is_tensor(value) or isinstance(value, np.ndarray | np.generic | int | float | complex)


def _input_dtypes(args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    """Returns a dtype, or a nest of dtypes, for each argument that holds numbers."""
    return [
        tf.nest.map_structure(
            lambda leaf: tf.convert_to_tensor(leaf).dtype if _is_numeric(leaf) else leaf, value
        )
        for value in (*args, *kwargs.values())
        if any(map(_is_numeric, tf.nest.flatten(value)))
    ]


def _hashable(constant: Any) -> Hashable:
    try:
        hash(constant)
    except TypeError:
        return repr(constant)
    return constant


def _example(tensor: tf.Tensor) -> Any:
    if (known := tf.get_static_value(tensor)) is not None:
        return known
    shape = [1] if tensor.shape.rank is None else [1 if size is None else size for size in tensor.shape]
    return np.full(shape, b"" if tensor.dtype == tf.string else 0, tensor.dtype.as_numpy_dtype)


def _dtypes_of(result: Any) -> Any:
    if any(value is None for value in tf.nest.flatten(result)):
        raise ValueError("The function returned None, which no tensor can hold")
    return tf.nest.map_structure(lambda value: tf.as_dtype(np.asarray(value).dtype), result)


def _cast(result: Any, dtypes: Any) -> list[np.ndarray]:
    """Returns `result` as a flat list of arrays, in the order and with the types of `dtypes`."""
    if not tf.nest.is_nested(dtypes):
        if not isinstance(result, dict | tuple | None):
            # Copy the result, because TensorFlow may keep the buffer while `func` reuses it.
            return [np.array(result, dtypes.as_numpy_dtype)]
    elif isinstance(dtypes, dict):
        if isinstance(result, dict) and set(result) == set(dtypes):
            return [array for key in sorted(dtypes) for array in _cast(result[key], dtypes[key])]
    elif isinstance(result, list | tuple) and len(result) == len(dtypes):
        return [array for pair in zip(result, dtypes, strict=True) for array in _cast(*pair)]
    elif len(dtypes) == 1:
        return _cast(result, dtypes[0])
    returned = tf.nest.map_structure(lambda value: type(value).__name__, result)
    raise ValueError(f"The function returned {returned}, which does not match the output dtypes {dtypes}")
