"""The train task: train a network, and leave its checkpoint and history in the run folder."""

from __future__ import annotations

import hashlib
import logging
import os
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import optax
from matplotlib import pyplot

from probgraph.experiments.errors import ConfigError
from probgraph.experiments.learners import Cartpole, Characters, Train
from probgraph.experiments.schema import Experiment
from probgraph.models import rl
from probgraph.models.training import Context, Loss, Trainer, load_params
from probgraph.models.transformers import CausalLanguageModel, CharacterCorpus, generate

log = logging.getLogger("probgraph")

_CHECKPOINT = "checkpoint.npz"
_SAMPLES = 8


def train(experiment: Experiment, folder: Path) -> None:
    """Train the model, going on from the folder's checkpoint if it has one."""
    if experiment.seed < 0:
        raise ConfigError("seed", f"must be at least 0, not {experiment.seed}.")
    learn: Callable[..., list[str]]
    learn = _learn_cartpole if isinstance(experiment.model, Cartpole) else _learn_characters
    own = learn(experiment.model, experiment.task, experiment.seed, folder)
    print(f"Wrote {', '.join([_CHECKPOINT, *own])}, history.csv and history.png to {folder}")


def _learn_cartpole(config: Cartpole, task: Train, seed: int, folder: Path) -> list[str]:
    learner = rl.ActorLearner(
        rl.FrameStack(rl.CartPole(), config.frames),
        rl.FrameStackMLP(4, 2, config.frames, config.width),
        actors=config.actors,
        unroll=config.unroll,
        lag=config.lag,
        discount=config.discount,
        reward_scale=config.reward_scale,
        entropy_cost=config.entropy_cost,
    )
    optimizer, about = optax.adam(task.learning_rate, b1=0), {"model": "cartpole"}
    trainer = learner.trainer(optimizer, checkpoint=folder / _CHECKPOINT, about=about, seed=seed)
    _run(trainer, task, folder, lambda metrics: metrics["return"] >= config.goal)
    reached = trainer.history.evaluation["return"][-1]
    print(f"Average return {reached:.1f} of 500 after {trainer.step} updates")
    if reached < config.goal:
        log.warning("That is short of model.goal=%g. Raise task.steps.", config.goal)
    return []


def _learn_characters(config: Characters, task: Train, seed: int, folder: Path) -> list[str]:
    corpus, best = _read(config), folder / "best.npz"
    sizes = {name: getattr(config, name) for name in ("width", "heads", "layers", "dropout")}
    model = CausalLanguageModel(corpus.vocab_size, max_length=config.context, **sizes)

    def loss(params: Any, batch: Any, context: Context) -> Loss:
        found = model.loss(params, **batch, rng=context.rng if context.training else None)
        return Loss(found.mean, found.weight)

    trainer = Trainer(
        loss,
        model.init,
        optax.chain(optax.clip_by_global_norm(1.0), optax.adam(task.learning_rate, b2=0.99)),
        lambda _, step: {"tokens": corpus.batch(step, config.batch_size, config.context, seed)},
        evaluation=corpus.held_out_batches(config.batch_size, config.context),
        checkpoint=folder / _CHECKPOINT,
        about={
            "model": "characters",
            "training text": hashlib.sha256(corpus.train.tobytes()).hexdigest()[:16],
            "vocabulary": corpus.vocabulary,
            "heads": config.heads,
        },
        seed=seed,
    )

    def keep_best(_: object) -> bool:
        losses = trainer.history.evaluation["loss"]
        rounds_since = len(losses) - 1 - int(np.nanargmin(losses))
        if not rounds_since:
            trainer.save(best)
        return rounds_since >= config.patience

    _run(trainer, task, folder, keep_best)
    rounds, baseline = trainer.history.evaluation, corpus.bigram_loss()
    lowest = np.nanargmin(rounds["loss"])
    print(
        f"Held-out loss {rounds['loss'][lowest]:.3f} nats a character, at step "
        f"{rounds['step'][lowest]} of {trainer.step}. A bigram model has {baseline:.3f}."
    )
    if rounds["loss"][lowest] >= baseline:
        log.warning("That is no better than bigrams. Take more task.steps, or a longer text.")

    params, prompt = load_params(best, trainer.params), corpus.held_out[:1]
    rows = generate(model, params, [prompt] * _SAMPLES, config.context, temperature=0.8, seed=seed)
    texts = [corpus.decode(np.append(prompt, row)) for row in rows]
    (folder / "samples.txt").write_text("\n\n".join(texts) + "\n", "utf-8")
    return [best.name, "samples.txt"]


def _read(config: Characters) -> CharacterCorpus:
    if config.text is None:
        raise ConfigError("model.text", "set it to the path of a text file.")
    try:
        share = config.most_held_out / max(os.path.getsize(config.text), 1)
        corpus = CharacterCorpus.read(config.text, min(config.held_out, share))
    except (OSError, ValueError) as error:
        raise ConfigError("model.text", error) from error
    if len(corpus.train) <= config.context:
        count = len(corpus.train)
        raise ConfigError("model.context", f"must be below the {count} characters to train on.")
    return corpus


def _run(trainer: Trainer, task: Train, folder: Path, until: Callable[[Any], bool]) -> None:
    """Train, and write the history however that ends."""
    if trainer.step:
        print(f"Resuming after step {trainer.step}", flush=True)
    try:
        with warnings.catch_warnings(record=True) as caught:
            trainer.run(
                task.steps,
                evaluate_every=task.evaluate_every,
                checkpoint_every=task.checkpoint_every,
                until=until,
                progress=task.progress,
            )
    finally:
        for warning in caught:
            log.warning("%s", warning.message)
        if len(trainer.history.evaluation["step"]):
            trainer.history.to_frame().to_csv(folder / "history.csv", index=False)
            figure = trainer.history.plot()
            figure.savefig(folder / "history.png", dpi=150)
            pyplot.close(figure)
    if trainer.interrupted:
        print(f"To go on, repeat the command with hydra.run.dir={folder}")
        raise KeyboardInterrupt
