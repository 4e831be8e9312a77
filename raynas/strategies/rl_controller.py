"""The base class of the reinforcement-learning strategies, `Reinforce` and `DDPG`."""

import bisect
import math
from abc import abstractmethod
from collections import deque

import torch

from raynas.spaces.candidate import Candidate
from raynas.strategies.strategy import Strategy, require_objectives
from raynas.system.scoped import threads
from raynas.trial_result import TrialResult

MOST_EPISODES = 500  # On resuming, only so many of the newest results are trained on.
ATTEMPTS = 10


class RLController(Strategy):
    """Turns results into rewards, and trains the policy on them before the next proposal.

    A reward is the share of earlier results that a result beats, so no scale needs tuning.
    """

    def start(self) -> None:
        problem = self.problem
        require_objectives(type(self).__name__, problem, 1)
        self.generator = torch.Generator().manual_seed(problem.rng.getrandbits(63))
        self._scores: list[tuple[float, float]] = []
        self._episodes: deque[tuple[list[float], float]] = deque(maxlen=MOST_EPISODES)
        if problem.space.choices:
            with torch.random.fork_rng(devices=[]):
                torch.default_generator.manual_seed(problem.rng.getrandbits(63))
                self.build()

    @abstractmethod
    def build(self) -> None: ...

    @abstractmethod
    def act(self, attempt: int) -> list[float]:
        """Sample a point. `attempt` counts those just before it that were not admitted."""

    @abstractmethod
    def learn(self, point: list[float], reward: float) -> None: ...

    def tell(self, candidate: Candidate, outcome: TrialResult) -> None:
        score = (outcome.violation, outcome.losses[0]) if outcome.losses else (math.inf, 0)
        earlier = self._scores
        place = (bisect.bisect_left(earlier, score) + bisect.bisect(earlier, score)) / 2
        reward = 1 - (place + 0.5) / (len(earlier) + 1)
        self._episodes.append((self.problem.point(candidate), reward))
        bisect.insort(earlier, score)

    def ask(self) -> Candidate | None:
        if not self.problem.space.choices:
            return self.problem.draw()
        with threads(1):  # The networks are tiny, and the cores belong to the workers.
            with torch.enable_grad():
                while self._episodes:
                    self.learn(*self._episodes.popleft())
            with torch.no_grad():
                for attempt in range(ATTEMPTS):
                    if self.problem.admits(candidate := self.problem.at(self.act(attempt))):
                        break
        return self.problem.near(candidate)
