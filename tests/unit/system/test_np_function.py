import collections
import dataclasses
import enum

import keras
import numpy as np
import pytest
import tensorflow as tf
from running import make_agent, tiny

from coachlite import np_function

Pair = collections.namedtuple("Pair", "second first")
Axis = enum.IntEnum("Axis", "ROWS COLUMNS")
F32, F64, I32 = np.array([1, 2], np.float32), np.array([3, 4], np.float64), np.array([5, 6], np.int32)


@dataclasses.dataclass(frozen=True)
class Options:
    factors: list


def eagerly(function, *arrays):
    return tf.nest.map_structure(np.asarray, function(*tf.nest.map_structure(tf.constant, arrays)))


def with_unknown_batch(array):
    return tf.TensorSpec([None, *array.shape[1:]], array.dtype)


def in_tf_function(function, *arrays):
    concrete = tf.function(function).get_concrete_function(*tf.nest.map_structure(with_unknown_batch, arrays))
    return eagerly(concrete, *arrays)


def in_session(function, *arrays):
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        inputs = tf.nest.map_structure(lambda array: tf.compat.v1.placeholder(array.dtype, [None]), arrays)
        feed = dict(zip(tf.nest.flatten(inputs), tf.nest.flatten(arrays), strict=True))
        return tf.nest.map_structure(np.asarray, session.run(function(*inputs), feed))


in_every_mode = pytest.mark.parametrize("mode", [eagerly, in_tf_function, in_session])


def calling(function, *constants, **keywords):
    return lambda x: function(x, *constants, **keywords)


def combine(x, how="add", *, other=None):
    assert isinstance(x, np.ndarray) and type(how) is str and other is None
    return x + x if how == "add" else x > 1


def scale(x, factor=2.0):
    return x * factor, factor


# Each makes its function anew, so that no mode profits from the dtypes that another inferred.
FORMS = {
    "inline": (lambda: np_function(np.square), [F32], F32**2),
    "bare": (lambda: np_function(combine), [I32], I32 * 2),
    "empty brackets": (lambda: np_function()(combine), [F64], F64 * 2),
    "one dtype": (lambda: np_function(output_dtypes=tf.float32)(combine), [F64], np.float32([6, 8])),
    "numpy dtype": (lambda: np_function(combine, np.int64), [F32], np.int64([2, 4])),
    "list of dtypes": (
        lambda: np_function(lambda x: (x, x), [tf.int32, tf.float64]),
        [F32],
        [np.int32([1, 2]), np.float64([1, 2])],
    ),
    "nest of dtypes": (
        lambda: np_function(lambda x: {"b": x, "a": Pair(x, -x)}, {"a": Pair("int32", "int8"), "b": "half"}),
        [F32],
        {"a": Pair(np.int32([1, 2]), np.int8([-1, -2])), "b": np.float16([1, 2])},
    ),
    "callable": (lambda: np_function(lambda x: (x / 1, x * 2.0), lambda x: (x, x)), [I32], (I32, I32 * 2)),
    "callable of two": (lambda: np_function(np.add, lambda x, y: y), [F64, I32], np.int32([8, 10])),
    "callable of a nest": (
        lambda: np_function(lambda x: x["a"] + x["b"], lambda x: x["a"]),
        [{"a": F32, "b": F64}],
        np.float32([4, 6]),
    ),
    "callable of a default": (
        lambda: calling(np_function(scale, lambda x, factor: (x, factor)), 2.0),
        [I32],
        (I32 * 2, np.float32(2)),
    ),
    "nests": (
        lambda: np_function(lambda x, y: {"sum": x["a"] + y.first, "rest": [y.second, len(x)]}),
        [{"a": F32}, Pair(I32, F64)],
        {"sum": np.float64([4, 6]), "rest": [I32, np.int64(1)]},
    ),
    "python scalar": (lambda: calling(np_function(scale), 3.0), [F32], (F32 * 3, np.float32(3))),
    "array": (lambda: calling(np_function(np.add), F64), [F32], np.float64([4, 6])),
    "text by position": (lambda: calling(np_function(combine), "compare"), [F32], F32 > 1),
    "text by keyword": (lambda: calling(np_function(combine), how="compare", other=None), [F32], F32 > 1),
    "tensor by keyword": (lambda: lambda y: np_function(combine)(x=y), [F32], F32 * 2),
    "objects": (
        lambda: calling(
            np_function(lambda x, options, axis: x * options.factors[0] * (axis is Axis.ROWS)),
            Options([3]),
            axis=Axis.ROWS,
        ),
        [F32],
        F32 * 3,
    ),
    "text as result": (lambda: np_function(lambda x: x.astype(str)), [I32], np.array([b"5", b"6"], object)),
}


def assert_same(actual, expected):
    tf.nest.assert_same_structure(actual, expected)
    for got, wanted in zip(tf.nest.flatten(actual), tf.nest.flatten(expected), strict=True):
        np.testing.assert_array_equal(got, wanted, strict=True)


@in_every_mode
@pytest.mark.parametrize("form", FORMS)
def test_each_form_gives_the_same_values_and_dtypes(form, mode):
    make, inputs, expected = FORMS[form]
    assert_same(mode(make(), *inputs), expected)


@pytest.mark.parametrize("make", [tf.Variable, keras.Variable])
def test_variables_are_read_at_each_call(make):
    variable, square = make(F32), np_function(np.square)
    compiled = tf.function(lambda: square(variable))
    compiled()
    variable.assign(F32 + 1)
    assert compiled().numpy().tolist() == square(variable).numpy().tolist() == [4, 9]


def test_it_may_be_an_argument_of_a_tf_function():
    result = tf.function(lambda function, x: function(x))(np_function(combine), F32)
    assert_same(result.numpy(), F32 * 2)


def test_variables_in_a_session():
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        variable = tf.Variable(F32)
        session.run(variable.initializer)
        assert_same(session.run(np_function(np.square)(variable)), F32**2)


def test_dtypes_are_inferred_once_for_each_kind_of_call():
    probed = []

    @np_function
    def cast(x, dtype="int8"):
        probed.append((x.dtype.name, dtype))
        return x.astype(dtype)

    with tf.Graph().as_default():
        results = [cast(F32), cast(F32[:1], "int8"), cast(F64), cast(F32, "bool"), cast(dtype="bool", x=F32)]
    assert [result.dtype for result in results] == [tf.int8] * 3 + [tf.bool] * 2
    assert probed == [("float32", "int8"), ("float64", "int8"), ("float32", "bool")]


def test_a_failed_probe_asks_for_output_dtypes():
    def invert(x):
        return np.linalg.inv(np.diag(x))

    with pytest.raises(ValueError, match=r"invert.*Pass output_dtypes"):
        in_tf_function(np_function(invert), F32)
    assert_same(in_tf_function(np_function(invert, tf.float32), F32), np.diag(1 / F32))


@in_every_mode
def test_no_buffer_is_shared_with_the_function(mode):
    buffer = np.zeros(2, np.float32)

    @np_function
    def double_in_place(x):
        x *= 2
        buffer[:] = x
        return buffer

    def twice(x):
        once = double_in_place(x)
        return x + 0, once, double_in_place(once)

    assert_same(mode(twice, F32), (F32, F32 * 2, F32 * 4))


@pytest.mark.parametrize(
    ("function", "dtypes", "message"),
    [
        (lambda x: (x, x), tf.float32, "does not match"),
        (lambda x: (x, x, x), [tf.float32] * 2, "does not match"),
        (lambda x: {"a": x}, {"b": tf.float32}, "does not match"),
        (lambda x: None, None, "returned None"),
    ],
)
def test_a_result_that_does_not_fit_is_an_error(function, dtypes, message):
    with pytest.raises(ValueError, match=message):
        np_function(function, dtypes)(F32)


def test_dtypes_in_place_of_the_function_are_refused():
    with pytest.raises(TypeError, match="output_dtypes="):
        np_function(tf.float32)


DRAWS = []


def relabel(batch, rng):
    DRAWS.append(rng.random())
    return batch | {"reward": np.full_like(batch["reward"], -5), "discount": 0 * batch["discount"]}


def test_batch_transform_changes_what_is_learned_and_has_a_seeded_rng(caplog):
    caplog.set_level("INFO", "coachlite")
    preset = tiny(agent__batch_transform=f"{__name__}:relabel", agent__learning_rate=0.1)
    agent = make_agent(preset)
    updates = agent.improve().updates
    first = DRAWS.copy()
    assert len(set(first)) == len(first) == updates
    assert agent.q.predict(np.zeros((1, 4), np.float32)) == pytest.approx(np.full((1, 2), -5), abs=1)
    assert "plain graph" in caplog.text
    DRAWS.clear()
    make_agent(preset | {"compute.compile": "eager", "schedule.total_steps": 48}).improve()
    assert DRAWS and first[: len(DRAWS)] == DRAWS
