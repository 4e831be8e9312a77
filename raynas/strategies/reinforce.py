"""An LSTM controller trained by REINFORCE (Zoph and Le, 2017)."""

import math
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass

import torch
from torch import Tensor, nn

from raynas.errors import require_number
from raynas.strategies.rl_controller import RLController

BINS = 16  # An ordered choice with more settings is cut into so many tokens.
BASELINE_DECAY = 0.99
CLIP = 5.0


@dataclass
class Reinforce(RLController):
    """An LSTM that writes one choice after another, trained by REINFORCE on one objective."""

    _: KW_ONLY
    hidden: int = 100
    lr: float = 0.005
    entropy: float = 0.0

    def __post_init__(self) -> None:
        require_number("hidden", self.hidden, 1, whole=True)
        require_number("lr", self.lr, 0)
        require_number("entropy", self.entropy, 0)

    def build(self) -> None:
        self._sizes = [
            min(choice.size or BINS, BINS) if choice.ordered else choice.size or 1
            for choice in self.problem.space.choices
        ]
        self._cell = nn.LSTMCell(self.hidden, self.hidden)
        self._heads = nn.ModuleList(nn.Linear(self.hidden, size) for size in self._sizes)
        self._embeddings = nn.ModuleList(nn.Embedding(size, self.hidden) for size in self._sizes)
        self._network = nn.ModuleList([self._cell, self._heads, self._embeddings])
        self._optimizer = torch.optim.Adam(self._network.parameters(), self.lr)
        self._baseline = 0.5

    def _unroll(self, token_at: Callable[[int, Tensor], int | None]) -> None:
        """`token_at` gets each choice's log-probabilities, and gives None if it is unread."""
        inputs, state = torch.zeros(self.hidden), None
        for place, (head, embedding) in enumerate(zip(self._heads, self._embeddings, strict=True)):
            state = self._cell(inputs, state)
            token = token_at(place, head(state[0]).log_softmax(0))
            inputs = torch.zeros(self.hidden) if token is None else embedding(torch.tensor(token))

    def act(self, attempt: int) -> list[float]:
        point = []

        def sample(place: int, log_chances: Tensor) -> int:
            token = int(torch.multinomial(log_chances.exp(), 1, generator=self.generator))
            point.append((token + self.problem.rng.random()) / self._sizes[place])
            return token

        self._unroll(sample)
        return point

    def learn(self, point: list[float], reward: float) -> None:
        """The point is scored under the current policy, so results may come in any order."""
        terms = []

        def replay(place: int, log_chances: Tensor) -> int | None:
            if math.isnan(point[place]):
                return None
            token = min(int(point[place] * self._sizes[place]), self._sizes[place] - 1)
            entropy = -(log_chances.exp() * log_chances).sum()
            terms.append((reward - self._baseline) * log_chances[token] + self.entropy * entropy)
            return token

        self._unroll(replay)
        self._baseline += (1 - BASELINE_DECAY) * (reward - self._baseline)
        if terms:
            self._optimizer.zero_grad()
            (-torch.stack(terms).sum()).backward()
            nn.utils.clip_grad_norm_(self._network.parameters(), CLIP)
            self._optimizer.step()
