"""All that knows nnsight and transformers: score, record, generate and gradient, under an edit."""

import contextlib

# Importing nnsight gives every object a `save`, after which anyio refuses to define its stream
# classes, and so async HTTP fails in the user's program. They are defined first, unless the user
# has imported nnsight already.
with contextlib.suppress(TypeError):
    from anyio.abc import SocketAttribute  # noqa: F401
    from anyio.streams import file, tls  # noqa: F401
