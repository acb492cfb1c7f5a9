"""The code that runs beside the model, here or on an NDIF server.

It travels as source and must work in NDIF's sandbox, so everything in this package keeps to these rules:

- plain functions over dicts, lists and tensors; no dataclasses, decorators or imports of the rest of steerguard;
- the model is touched only through `.output` and `.skip`: no hooks, weights, `tracer.stop()` or global seeds;
- device and dtype come from activations;
- the body of a trace is one call, since nnsight compiles it apart from the function around it.

`layout` holds the paths of the model's decoder `blocks` and its `head`, and its `pad` and `stops` token ids.
A local one may hold `from_states`, which does what `readout.from_logits` does, from the head's input.
A row is (prompt, answers) in token ids. A cell is (edit, row), by index. `size` bounds the tokens in one pass.
"""
