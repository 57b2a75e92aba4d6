"""Finds the callbacks of a running `fit`, to which Keras gives a callback no access."""

import inspect
import traceback

from keras.callbacks import Callback, CallbackList


def running_list(callback: Callback) -> CallbackList | None:
    """The list that is calling `on_train_begin` of `callback` just now, if a list is."""
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        if frame.f_code is CallbackList.on_train_begin.__code__:
            caller = frame.f_locals["self"]
            return caller if callback in caller.callbacks else None
    return None
