"""The train task: train a network, and leave its checkpoint and history in the run folder."""

from __future__ import annotations

import hashlib
import logging
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import optax

from probgraph.core.runtime import processes
from probgraph.experiments.config.errors import ConfigError, blame_arguments
from probgraph.experiments.config.schema import Experiment
from probgraph.experiments.config.tasks import CartpoleConfig, CharactersConfig, TrainConfig
from probgraph.experiments.tables.writing import write_csv
from probgraph.experiments.tasks import plots
from probgraph.experiments.tasks.runs import Run, Stats, file_hash
from probgraph.models import rl
from probgraph.models.training import Context, Loss, Trainer, load_params
from probgraph.models.transformers import CausalLanguageModel, CharacterCorpus, generate

log = logging.getLogger("probgraph")

_CHECKPOINT = "checkpoint.npz"
_SAMPLES = 8


def train(experiment: Experiment, run: Run) -> Stats:
    """Train the model, going on from the folder's checkpoint if it has one."""
    with blame_arguments({"devices": "task.devices"}):
        if isinstance(experiment.model, CartpoleConfig):
            return _learn_cartpole(experiment.model, experiment.task, experiment.seed, run)
        return _learn_characters(experiment.model, experiment.task, experiment.seed, run)


def _learn_cartpole(config: CartpoleConfig, task: TrainConfig, seed: int, run: Run) -> Stats:
    run.begin({}, None)
    learner = rl.ActorLearner(
        rl.FrameStack(rl.CartPole(), config.frames),
        rl.FrameStackMLP(4, 2, frames=config.frames, width=config.width),
        actors=config.actors,
        unroll=config.unroll,
        lag=config.lag,
        discount=config.discount,
        reward_scale=config.reward_scale,
        entropy_cost=config.entropy_cost,
    )
    optimizer, about = optax.adam(task.learning_rate, b1=0), {"model": "cartpole"}
    trainer = learner.trainer(
        optimizer,
        checkpoint=run.checkpoint(_CHECKPOINT),
        about=about,
        seed=seed,
        devices=task.devices,
    )
    _run(trainer, task, run, lambda metrics: metrics["return"] >= config.goal)
    reached = trainer.history.evaluation["return"][-1]
    print(f"Average return {reached:.1f} of 500 after {trainer.step} updates")
    if reached < config.goal:
        log.warning("That is short of model.goal=%g. Raise task.steps.", config.goal)
    return {"steps": trainer.step, "return": float(reached)}


def _learn_characters(config: CharactersConfig, task: TrainConfig, seed: int, run: Run) -> Stats:
    corpus, text, best = _read(config), Path(str(config.path)), run.folder / "best.npz"
    run.begin({"model.path": text}, file_hash(text))
    sizes = {name: getattr(config, name) for name in ("width", "heads", "layers", "dropout")}
    model = CausalLanguageModel(corpus.vocab_size, max_length=config.context, **sizes)

    def loss(params: Any, batch: Any, context: Context) -> Loss:
        found = model.loss(params, **batch, rng=context.rng if context.training else None)
        return Loss(found.mean, found.weight)

    trainer = Trainer(
        loss,
        model.init,
        optax.chain(optax.clip_by_global_norm(1.0), optax.adam(task.learning_rate, b2=0.99)),
        corpus.training_batches(config.batch_size, config.context),
        evaluation=corpus.held_out_batches(config.batch_size, config.context),
        checkpoint=run.checkpoint(_CHECKPOINT),
        about={
            "model": "characters",
            "training text": hashlib.sha256(corpus.train.tobytes()).hexdigest()[:16],
            "vocabulary": corpus.vocabulary,
            "heads": config.heads,
        },
        seed=seed,
        devices=task.devices,
    )

    def keep_best(_: object) -> bool:
        losses = trainer.history.evaluation["loss"]
        rounds_since = len(losses) - 1 - int(np.nanargmin(losses))
        if not rounds_since:
            trainer.save(best)
        return rounds_since >= config.patience

    _run(trainer, task, run, keep_best)
    if not processes.is_leader():
        return {}
    rounds, baseline = trainer.history.evaluation, corpus.bigram_loss()
    lowest = np.nanargmin(rounds["loss"])
    print(
        f"Held-out loss {rounds['loss'][lowest]:.3f} nats a character, at step "
        f"{rounds['step'][lowest]} of {trainer.step}. A bigram model has {baseline:.3f}."
    )
    if rounds["loss"][lowest] >= baseline:
        log.warning("That is no better than bigrams. Take more task.steps, or a longer text.")

    params, prompt = load_params(run.output(best.name), trainer.params), corpus.held_out[:1]
    rows = generate(model, params, [prompt] * _SAMPLES, config.context, temperature=0.8, seed=seed)
    texts = [corpus.decode(np.append(prompt, row)) for row in rows]
    run.output("samples.txt").write_text("\n\n".join(texts) + "\n", "utf-8")
    found = {"held_out_loss": float(rounds["loss"][lowest]), "bigram_loss": float(baseline)}
    return {"steps": trainer.step, **found}


def _read(config: CharactersConfig) -> CharacterCorpus:
    if config.path is None:
        raise ConfigError("model.path", "set it to the path of a text file.")
    try:
        share = config.most_held_out / max(os.path.getsize(config.path), 1)
        corpus = CharacterCorpus.read(config.path, min(config.held_out, share))
    except (OSError, ValueError) as error:
        raise ConfigError("model.path", error) from error
    if len(corpus.train) <= config.context:
        count = len(corpus.train)
        raise ConfigError("model.context", f"must be below the {count} characters to train on.")
    return corpus


def _run(trainer: Trainer, task: TrainConfig, run: Run, until: Callable[[Any], bool]) -> None:
    """Train, and write the history however that ends."""
    if trainer.step:
        print(f"Resuming after step {trainer.step}", flush=True)
    try:
        trainer.run(
            task.steps,
            evaluate_every=task.evaluate_every,
            checkpoint_every=task.checkpoint_every,
            until=until,
            progress=task.progress,
        )
    finally:
        if processes.is_leader() and len(trainer.history.evaluation["step"]):
            write_csv(trainer.history.to_frame(), run.output("history.csv"), index=False)
            plots.save(trainer.history.plot(), run.output("history.png"))
    trainer.save(run.output(_CHECKPOINT))  # it holds the weights, so checkpoint=false keeps it too
    if trainer.interrupted:
        raise KeyboardInterrupt
