"""Running a model's call in parts, inside Keras's own step.

The step still gets the whole batch and the outputs for all of it. So its loss, its metrics, its optimizer and the
callbacks around it work as written, in a train_step of the user's too. Only the layers see fewer samples at a time,
and the backward pass computes each part's activations again.

    stage.py      when the layers are hooked, and what the report says
    forward.py    a call as a function of its tensors, which leaves no trace
    check.py      whether that function gives the same in parts
    split.py      cutting the batch, and joining what the parts give
    backends.py   the loop over the parts, for JAX and PyTorch, and in tensorflow_loop.py for TensorFlow
"""
