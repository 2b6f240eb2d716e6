"""Errors that callers may want to catch."""


class CompileError(RuntimeError):
    """A step cannot be compiled. No weight has moved, and `opt.step` still works."""


class SecondDerivativeError(RuntimeError):
    """The rule needs a second derivative that an operation of the game does not have."""
