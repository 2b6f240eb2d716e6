"""The callable that `opt.compile` returns."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, fx
from torch._subclasses.fake_tensor import DataDependentOutputException, DynamicOutputShapeException
from torch.optim import optimizer as torch_optimizer
from torch.utils._pytree import tree_flatten, tree_unflatten

from riemgame.compiled.guarded import Guarded, Interpreted, has_custom_functions
from riemgame.compiled.numbers import Numbers
from riemgame.compiled.plan import Plan
from riemgame.compiled.program import Program
from riemgame.compiled.trace import Trace, rehearse, trace
from riemgame.errors import CompileError
from riemgame.game import play
from riemgame.losses import Outcome
from riemgame.record import Record
from riemgame.rule import rule_name
from riemgame.scaling import current_scale
from riemgame.sources import Args, Called
from riemgame.step import Settings, Step

if TYPE_CHECKING:
    from riemgame.optimizer import GameOptimizer


@dataclass
class Compiled:
    """A program, how to read its outputs, and the optimizer's tensors that it is bound to."""

    program: Program
    layout: Any
    bare: bool
    state: list[tuple[Tensor | None, str, Tensor]]


@dataclass
class Variant:
    """All that is compiled for one structure of the settings."""

    plan: Plan
    accumulate: int
    numbers: Tensor
    scale: Tensor | None
    values: list[float] | None = None
    guarded: Guarded | None = None
    compiled: dict[Any, Compiled] = field(default_factory=dict)


class _Given(Called):
    """A game on samples that were drawn beforehand."""

    def __init__(self, game: Callable[..., Any], samples: list[Args]) -> None:
        super().__init__(game, (), iter(samples))

    def outputs(self) -> list[Tensor]:
        return []


class CompiledStep:
    """`step(*args)` and `step(batches=it)` stand for `opt.step(game, ...)`, and `step.run(n)` for n steps."""

    def __init__(self, optimizer: "GameOptimizer", game: Callable[..., Any], static: bool) -> None:
        Called(game, (), None)  # checks the game
        self._optimizer, self._game, self._static = optimizer, game, static
        self._numbers = Numbers()
        self._variants: dict[Any, Variant] = {}
        self._indices: dict[int, int] = {}
        self._hooked = torch.optim.Optimizer.profile_hook_step(
            lambda _, __, *args, **kw: self._step(args, **kw)
        )
        self._check_rule()
        # The call in progress, which `_launch` completes from inside Dynamo.
        self._variant: Variant
        self._settings: Settings
        self._record: Record
        self._launched: tuple[Compiled, Sequence[Any]]

    def __call__(self, *args: Any, batches: Iterator[Any] | None = None, accumulate: int = 1) -> Any:
        """One step. The first call, and any that needs a new trace, compiles before it moves."""
        if self._has_hooks():
            return self._hooked(self._optimizer, self._game, *args, batches=batches, accumulate=accumulate)
        return self._step(args, batches, accumulate)

    def run(self, n: int) -> Any:
        """`n` steps of a game without arguments. Returns the value of the last, which `opt.last` describes."""
        if type(n) is not int or n < 0:
            raise ValueError(f"run({n!r}) needs a whole number of steps, at least 0.")
        value, before = None, None
        while n > 0:
            value, n = self(), n - 1
            compiled, inputs = self._launched
            # Two steps on the same trace and tensors show that the game changes nothing that it reads.
            steady = (
                before
                and before[0] is compiled
                and all(a is b for a, b in zip(before[1], inputs, strict=True))
            )
            before = compiled, inputs
            if (
                steady
                and n > 1
                and self._variant.scale is None
                and not self._has_hooks()
                and not self._record.skipped
            ):
                with torch.no_grad(), _without_autocast():
                    compiled.program(inputs, n - 1)
                n = 1
        return value

    def _step(self, args: Args, batches: Iterator[Any] | None = None, accumulate: int = 1) -> Any:
        optimizer = self._optimizer
        source = Called(self._game, args, batches)
        self._settings = optimizer._prepare(accumulate)
        self._variant = variant = self._variant_for(accumulate)
        samples = [source.draw() for _ in range(variant.plan.draws)]
        with torch.enable_grad():
            if variant.guarded is None:
                self._launch_static(samples)
            else:
                bare, aux = variant.guarded(samples)
                self._record.note(Outcome({}, aux, bare))
        optimizer._finish(self._record, stored=False, counted=True)
        return self._record.result()

    def _variant_for(self, accumulate: int) -> Variant:
        """The variant for the present settings, with their values written to its tensors."""
        optimizer, numbers = self._optimizer, self._numbers
        numbers.read(self._settings)
        first = optimizer._params[0]
        scale = current_scale(optimizer.scaler, first)
        key = numbers.structure, accumulate, scale is None, first.device, optimizer._ranks.size()
        if key not in self._variants:
            self._check_rule()
            self._indices = {id(param): index for index, param in enumerate(optimizer._params)}
            vector = torch.empty(len(numbers.values), dtype=torch.float64, device=first.device)
            self._variant = new = Variant(Plan(optimizer._params), accumulate, vector, scale)
            with _refusing("rule"):
                rehearse(lambda: self._play(new.plan, rehearsal=True))
            new.guarded = None if self._static else Guarded(self._game, new.plan, self._launch_guarded)
            self._variants[key] = new
        variant = self._variants[key]
        if variant.values is not numbers.values:
            variant.numbers.copy_(torch.tensor(numbers.values, dtype=torch.float64), non_blocking=True)
            variant.values = numbers.values
        if variant.scale is not None and scale is not None:
            variant.scale.copy_(scale)
        return variant

    def _launch_guarded(self, graph: fx.GraphModule, inputs: Args) -> Sequence[Tensor]:
        # Dynamo guards the inputs' shapes and types, but not which of them are the players' tensors.
        key = graph, tuple([self._indices.get(id(value)) for value in inputs])

        def traced() -> Trace:
            return self._trace(lambda: Interpreted(graph, inputs), has_custom_functions(graph))

        return self._launch(key, inputs, traced)

    def _launch_static(self, samples: list[Args]) -> None:
        leaves, spec = tree_flatten(samples)
        kinds = [
            (self._indices.get(id(leaf)), _kind(leaf)) if isinstance(leaf, Tensor) else (type(leaf), leaf)
            for leaf in leaves
        ]
        autocast = [torch.is_autocast_enabled(d) and torch.get_autocast_dtype(d) for d in ("cpu", "cuda")]
        key = spec, *kinds, *autocast, *[_kind(param) for param in self._optimizer._params]
        self._check_inputs(leaves)
        # An alias for each argument, so that the trace cannot mistake it for a tensor that the game holds.
        leaves = [
            _alias(leaf) if isinstance(leaf, Tensor) and id(leaf) not in self._indices else leaf
            for leaf in leaves
        ]

        def traced() -> Trace:
            first, second = (
                self._trace(lambda: _Given(self._game, tree_unflatten(leaves, spec))) for _ in range(2)
            )
            if not first.same_as(second):
                raise CompileError(
                    "Two traces of the game differ, so it is not static: it reads something that changes, such "
                    "as a counter, an iterator, or Python's or NumPy's generator. Pass that in as a tensor."
                )
            self._check_inputs(second.inputs)
            return second

        self._launch(key, leaves, traced)

    def _launch(self, key: Any, inputs: Sequence[Any], traced: Callable[[], Trace]) -> Sequence[Tensor]:
        """Run the program for `key`, made first if need be. Returns the outputs that the source asked for."""
        optimizer = self._optimizer
        compiled = self._variant.compiled.get(key)
        if compiled is None or not all(
            [self._state(param).get(name) is t for param, name, t in compiled.state]
        ):
            recorded = traced()
            with torch.no_grad(), _without_autocast():
                program = Program(recorded, inputs)
            bound = {id(tensor) for tensor in recorded.inputs}
            owners = [None, *optimizer._params]
            state = [
                (owner, name, t)
                for owner in owners
                for name, t in self._state(owner).items()
                if id(t) in bound
            ]
            compiled = self._variant.compiled[key] = Compiled(program, self._layout, self._bare, state)
        if not self._static:
            self._check_inputs(inputs)
        with torch.no_grad(), _without_autocast():
            outputs = compiled.program(inputs)
        self._launched = compiled, inputs
        self._record = record = Record()
        constants, spec = compiled.layout
        if constants:
            outputs = list(outputs)
            for index, constant in constants:
                outputs.insert(index, constant)
        record.values, record.gradients, record.flag, record.aux, extra = tree_unflatten(outputs, spec)
        record.bare = compiled.bare
        return extra

    def _trace(
        self, make_source: Callable[[], Interpreted | _Given], first_order_only: bool = False
    ) -> Trace:
        def step() -> list[Tensor]:
            source = make_source()
            record = self._play(source, first_order_only=first_order_only)
            results = record.values, record.grad_norm, record.skipped, record.aux, source.outputs()
            leaves, spec = tree_flatten(results)
            self._layout = [(i, leaf) for i, leaf in enumerate(leaves) if not isinstance(leaf, Tensor)], spec
            self._bare = record.bare
            return [leaf.detach() for leaf in leaves if isinstance(leaf, Tensor)]

        with _refusing("game"):
            return trace(step)

    def _play(self, source: Any, *, rehearsal: bool = False, first_order_only: bool = False) -> Record:
        """The eager step's own code, on settings that are read from the variant's tensors."""
        optimizer, variant = self._optimizer, self._variant
        numbers = iter(variant.numbers.unbind())
        settings = self._numbers.substitute(self._settings, lambda _: next(numbers))
        step = Step(optimizer, settings, source, variant.accumulate, variant.scale)
        if rehearsal:
            step.world = 1
        record = step.run(play)
        if rehearsal:
            step.journal.forget()
        elif first_order_only and step.twice:
            raise CompileError(
                "The game uses a custom autograd.Function, whose second derivative Dynamo does not keep. "
                "Use opt.compile(game, static=True) or opt.step."
            )
        optimizer._skips.add(record.skipped)
        return record

    def _state(self, owner: Tensor | None) -> dict[str, Tensor]:
        return self._optimizer._rule_state if owner is None else self._optimizer.state.get(owner, {})

    def _has_hooks(self) -> bool:
        optimizer = self._optimizer
        return bool(
            optimizer._optimizer_step_pre_hooks
            or optimizer._optimizer_step_post_hooks
            or torch_optimizer._global_optimizer_pre_hooks
            or torch_optimizer._global_optimizer_post_hooks
        )

    def _check_rule(self) -> None:
        if not (rule := self._optimizer.rule).compilable:
            raise CompileError(
                f"The rule {rule_name(rule)!r} has a loop whose length depends on the data. Use opt.step."
            )

    def _check_inputs(self, inputs: Sequence[Any]) -> None:
        for value in inputs:
            if getattr(value, "grad_fn", None) is not None:
                raise CompileError(
                    f"The game reads a tensor of shape {tuple(value.shape)} that was computed from parameters "
                    "outside it, which a compiled step cannot differentiate. Compute it in the game, or detach it."
                )


def _kind(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.device, tensor.requires_grad


def _alias(tensor: Tensor) -> Tensor:
    return tensor.detach().requires_grad_(tensor.requires_grad)


def _without_autocast() -> Any:
    """The graph holds its own casts."""
    return torch._C._DisableAutocast()


@contextmanager
def _refusing(what: str) -> Iterator[None]:
    try:
        yield
    except (DataDependentOutputException, DynamicOutputShapeException) as error:
        raise CompileError(
            f"The {what} reads the value of a tensor ({error.func}), as .item(), an if or a mask does, and a "
            "graph cannot. Use torch.where, or opt.step."
        ) from error
