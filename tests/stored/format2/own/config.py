from ray import tune

from raynas import Search

TARGET = 3.0


class Descent:
    def __init__(self, config):
        self.lr, self.x, self.steps = config["lr"], 0.0, 0

    def step(self):
        self.x += self.lr * (TARGET - self.x)
        self.steps += 1
        return {"loss": (TARGET - self.x) ** 2, "done": self.steps == 3}

    def state_dict(self):
        return {"x": self.x, "steps": self.steps}

    def load_state_dict(self, state):
        self.x, self.steps = state["x"], state["steps"]


search = Search({"lr": tune.uniform(0.1, 0.9)}, Descent, minimize="loss", samples=5)
