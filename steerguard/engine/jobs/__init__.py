"""The code that runs beside the model, here or on an NDIF server.

It travels as source and must work in NDIF's sandbox, so this package keeps to these rules:

- Only functions, plain classes and TypedDicts: no dataclasses, named tuples or decorators, and no
  imports of the rest of steerguard.
- The model is touched only through `.inputs`, `.input`, `.output` and `.skip`: no hooks, weights,
  `tracer.stop()` or global seeds.
- The body of a trace is one call, since nnsight compiles it apart from the function around it.
- A pass hands its results to the host in one transfer, and nothing on the device is float64.

A job is a function of (model, layout, request, budget). `types` defines all four.
"""
