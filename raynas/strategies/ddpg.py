"""Deep deterministic policy gradient (Lillicrap et al., 2016), set up as in PaddleSlim."""

import copy
from collections import deque
from dataclasses import KW_ONLY, dataclass

import torch
from torch import Tensor, nn

from raynas.errors import require_number
from raynas.strategies.rl_controller import RLController

HIDDEN = 64
BATCH = 64
UPDATES = 8  # For each result.
WARM_UP = 16  # Actions are random until there are so many results.
MEMORY = 2000


@dataclass
class DDPG(RLController):
    """An actor and a critic for one objective. An action sets all choices at once.

    The observation is the step number and the previous action. `noise` shrinks with each
    proposal, and grows when one repeats.
    """

    _: KW_ONLY
    lr: float = 0.003
    gamma: float = 0.99
    tau: float = 0.001
    noise: float = 0.5

    def __post_init__(self) -> None:
        require_number("lr", self.lr, 0)
        require_number("gamma", self.gamma, 0, most=1)
        require_number("tau", self.tau, 0, most=1)
        require_number("noise", self.noise, 0)

    def build(self) -> None:
        width = len(self.problem.space.choices)
        self._actor = nn.Sequential(_perceptron(1 + width, width), nn.Tanh())
        self._critic = _perceptron(1 + 2 * width, 1)
        self._networks = nn.ModuleList([self._actor, self._critic])
        self._targets = copy.deepcopy(self._networks).requires_grad_(False)
        self._optimizers = [
            torch.optim.Adam(self._actor.parameters(), self.lr / 3, fused=True),
            torch.optim.Adam(self._critic.parameters(), self.lr, weight_decay=1e-4, fused=True),
        ]
        self._observation, self._steps, self._spread = torch.zeros(1 + width), 0, self.noise
        self._memory: deque[tuple[Tensor, ...]] = deque(maxlen=MEMORY)

    def act(self, attempt: int) -> list[float]:
        width = len(self._observation) - 1
        if self._steps < WARM_UP:
            return torch.rand(width, generator=self.generator).tolist()
        self._spread = min(max(self._spread * (1.1 if attempt else 0.98), 0.02), 2)
        jitter = self._spread * torch.randn(width, generator=self.generator)
        return ((self._actor(self._observation) + jitter + 1) / 2).tolist()

    def learn(self, point: list[float], reward: float) -> None:
        action = (2 * torch.tensor(point) - 1).nan_to_num()
        self._steps += 1
        after = torch.cat([torch.tensor([self._steps / (self._steps + 100)]), action])
        self._memory.append((self._observation, action, torch.tensor([reward - 0.5]), after))
        self._observation = after
        if self._steps < WARM_UP:
            return
        for _ in range(UPDATES):
            drawn = self.problem.rng.choices(self._memory, k=BATCH)
            self._update(*(torch.stack(part) for part in zip(*drawn, strict=True)))

    def _update(self, before: Tensor, action: Tensor, reward: Tensor, after: Tensor) -> None:
        later = self._targets[1](torch.cat([after, self._targets[0](after)], 1))
        value = self._critic(torch.cat([before, action], 1))
        _step(self._optimizers[1], nn.functional.mse_loss(value, reward + self.gamma * later))
        chosen = self._actor(before)
        # Without the penalty the tanh saturates, and the actor can never turn back.
        penalty = 0.02 * chosen.square().sum(1).mean()
        _step(self._optimizers[0], penalty - self._critic(torch.cat([before, chosen], 1)).mean())
        for slow, fast in zip(self._targets.parameters(), self._networks.parameters(), strict=True):
            slow.lerp_(fast.detach(), self.tau)


def _perceptron(w_in: int, w_out: int) -> nn.Module:
    layers = [nn.Linear(w_in, HIDDEN), nn.ReLU(), nn.Linear(HIDDEN, HIDDEN), nn.ReLU()]
    return nn.Sequential(*layers, nn.Linear(HIDDEN, w_out))


def _step(optimizer: torch.optim.Optimizer, loss: Tensor) -> None:
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
