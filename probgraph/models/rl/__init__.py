"""Reinforcement learning on the graph. Time is the first axis, and any batch axes follow it."""

from probgraph.models.rl.actions import policy_entropy, sample_actions
from probgraph.models.rl.actor_learner import ActorLearner
from probgraph.models.rl.environments import (
    CartPole,
    Environment,
    Episodes,
    FrameStack,
    Trajectory,
    begin_episodes,
    rollout,
    stack_frames,
)
from probgraph.models.rl.losses import ImpalaLoss, impala_loss, q_learning_loss
from probgraph.models.rl.networks import AtariNet, FrameStackMLP
from probgraph.models.rl.returns import VTraceTargets, leaky_vtrace, vtrace, vtrace_targets
from probgraph.models.rl.simulator import LearnedSimulator, Serializer

__all__ = [
    "ActorLearner", "AtariNet", "CartPole", "Environment", "Episodes", "FrameStack",
    "FrameStackMLP", "ImpalaLoss", "LearnedSimulator", "Serializer", "Trajectory", "VTraceTargets",
    "begin_episodes", "impala_loss", "leaky_vtrace", "policy_entropy", "q_learning_loss",
    "rollout", "sample_actions", "stack_frames", "vtrace", "vtrace_targets",
]  # fmt: skip
