"""Imported, or given as a --plugin, wherever the kernels run in Triton's interpreter.

The interpreter works out an overflow check for every integer operation, and drops it unread unless it is in debug mode.
"""

import dataclasses

from triton.runtime.interpreter import interpreter_builder

interpreter_builder.options = dataclasses.replace(interpreter_builder.options, sanitize_overflow=False)
