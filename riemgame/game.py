"""The game as a rule sees it."""

import torch
from torch import Tensor

from riemgame import moves
from riemgame.base import Scalar
from riemgame.evaluation import Evaluation
from riemgame.guard import copies
from riemgame.losses import PLAYERS
from riemgame.players import Parts
from riemgame.step import Step
from riemgame.tangent import Position, Tangent, scaled


class Game:
    """Evaluates and moves the players during one step.

    Accumulation, loss scaling, ranks, the guard and tracing all lie under it, so every rule has them.
    """

    def __init__(self, step: Step) -> None:
        self._step = step
        self._origins: dict[str, tuple[Position, Parts]] = {}  # where trial moves started
        self._remembered: list[tuple[str, Tangent]] = []

    @property
    def tau(self) -> Scalar:
        """τ, the ratio of the max player's rate to the min player's."""
        return self._step.settings.tau

    def evaluate(self, players: tuple[str, ...] = PLAYERS, order: int = 1) -> Evaluation:
        """Evaluate the game here, on a new sample. `order=2` allows second derivatives, for both players."""
        if order not in (1, 2) or isinstance(players, str) or not players:
            raise ValueError(
                f"evaluate({players!r}, order={order!r}) needs a tuple of players and order 1 or 2."
            )
        return Evaluation(self._step, tuple(players), order)

    def move(self, *, min: Tangent | None = None, max: Tangent | None = None, trial: bool = False) -> None:
        """Step each given player *against* its direction, through clipping, base, rate and retraction.

        A trial leaves the base's state alone, and the next move starts from where the trial did.
        """
        self._return()
        for direction in self._here(min, max):
            if trial:
                start = copies([slot.param for slot in direction.parts])
                self._origins[direction.at.player.name] = (
                    direction.at,
                    dict(zip(direction.parts, start, strict=True)),
                )
            moves.descend(self._step, direction, trial=trial)

    def shift(self, *, min: Tangent | None = None, max: Tangent | None = None) -> None:
        """Move each given player *along* its vector, through the retraction alone."""
        self._return()
        for displacement in self._here(min, max):
            moves.shift(self._step, displacement)

    def transport(self, v: Tangent) -> Tangent:
        """`v`, carried from its own point to where its player stands now."""
        return v.moved(self._step.position(v.at.player.name))

    def rate(self, v: Tangent) -> Tangent:
        """`v` times the step size of each of its groups: γ for min, and τγ for max."""
        parts: Parts = {}
        for block in (*v.at.player.flat, *v.at.player.curved):
            own = {slot: v.parts[slot] for slot in block.slots if slot in v.parts}
            parts |= scaled(own, self._step.settings.rate(block.group))
        return Tangent(v.at, parts)

    def way_back(self, player: str) -> Tangent:
        """The tangent vector that leads from here to where the player began this step, to first order."""
        at = self._step.position(player)
        starts = {slot: self._step.journal.original(slot.param) for slot in at.player.slots}
        return at.tangent({slot: start - slot.param for slot, start in starts.items() if start is not None})

    def state(self, name: str, initial: float) -> Tensor:
        """A scalar that lasts between steps, int64 or float64 as `initial` is. Change it in place."""
        step = self._step
        state, device = step.optimizer._rule_state, step.players["min"].slots[0].param.device
        if name not in state:
            dtype = torch.int64 if isinstance(initial, int) else torch.float64
            step.journal.create(state, name, lambda: torch.tensor(initial, dtype=dtype, device=device))
        step.journal.save([state[name]])
        return state[name]

    def remember(self, name: str, v: Tangent) -> None:
        """Keep `v` for the next step, transported to where this one ends. Each player has its own names."""
        self._remembered.append((name, v))

    def recall(self, name: str, default: Tangent) -> Tangent:
        """What the last step remembered for the player of `default`, which stands in where there is nothing."""
        step, default = self._step, self.transport(default)
        parts = {
            slot: torch.where(
                step.buffer(slot, f"rule.{name}.set", torch.bool), step.buffer(slot, f"rule.{name}"), part
            )
            for slot, part in default.parts.items()
        }
        return Tangent(default.at, parts)

    def _here(self, *vectors: Tangent | None) -> list[Tangent]:
        pairs = zip(PLAYERS, vectors, strict=True)
        return [v.moved(self._step.position(name)) for name, v in pairs if v is not None]

    def _return(self) -> None:
        for name, (position, weights) in self._origins.items():
            for slot, weight in weights.items():
                slot.param.copy_(weight)
            self._step.positions[name] = position
            self._step.moves += 1
        self._origins.clear()


def play(step: Step) -> None:
    """Run the optimizer's rule once."""
    game = Game(step)
    step.settings.rule.step(game)
    game._return()
    for name, v in game._remembered:
        for slot, part in game.transport(v).parts.items():
            value, flag = step.buffer(slot, f"rule.{name}"), step.buffer(slot, f"rule.{name}.set", torch.bool)
            step.journal.save([value, flag])
            value.copy_(part)
            flag.fill_(True)
