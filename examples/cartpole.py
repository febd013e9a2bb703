"""Learn to balance a pole, with actors that lag the learner: `python examples/cartpole.py [SEED]`.

Each update is one compiled program. A loop plays 32 carts for 32 steps with stale weights, and
V-trace corrects for the difference between those and the learner's.
"""

import sys
import time

import optax

from probgraph.models import rl

GOAL, MAX_UPDATES = 450, 3000


def learn(seed, progress=True):
    environment = rl.FrameStack(rl.CartPole(), frames=2)
    network = rl.FrameStackMLP(features=4, actions=2, frames=2)
    learner = rl.ActorLearner(environment, network, lag=4, reward_scale=0.1, entropy_cost=0.005)
    # No momentum: it would keep pushing a policy in a direction that new experience has left.
    trainer = learner.trainer(optax.adam(2e-3, b1=0), seed=seed)
    trainer.run(
        MAX_UPDATES,
        evaluate_every=25,
        until=lambda metrics: metrics["return"] >= GOAL,
        progress=progress,
    )
    return trainer


if __name__ == "__main__":
    began = time.perf_counter()
    trainer = learn(int(sys.argv[1]) if sys.argv[1:] else 0)
    print(
        f"Average return {trainer.history.evaluation['return'][-1]:.0f} of 500 over 100 episodes, "
        f"after {trainer.step} updates and {time.perf_counter() - began:.1f} s."
    )
