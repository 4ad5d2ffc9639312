"""The long-lived `Trainer`, and a notebook's cell that is edited and run again."""

import logging
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
from training.tiny import FIELD, IMAGE, TINY, TWO, same_weights
from znn.engine import InputError, Trainer, bench_network, load_model, train
from znn.engine.networks.model import load_state
from znn.engine.training.learner import Learner
from znn.engine.training.loop import Loop

JOB = {"image": IMAGE, "label": TWO} | TINY | {"steps": 3}
OTHER = (0.3 * FIELD.std() < FIELD).astype(np.uint8) * 255


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(Loop, "report", lambda *_, **__: None)  # Drawing takes longer than these runs.


@pytest.fixture
def cell():
    return partial(train, **JOB, out="run")


@pytest.mark.parametrize("settings", [{}, {"accumulate": 2}])
def test_steps_give_the_bits_of_train_and_need_no_folder(tmp_path, settings):
    job = JOB | {"steps": 7} | settings
    whole, trainer = train(**job), Trainer(**job)
    trainer.step(), trainer.step(2), trainer.score(), trainer.step(4)
    assert trainer.steps == 7 and same_weights(trainer.model, whole)
    assert trainer.score() == whole.details["validation"]
    assert not any(tmp_path.iterdir())
    trainer.step()
    assert not same_weights(trainer.model, whole)


def test_a_saved_trainer_resumes_bit_for_bit(tmp_path):
    trainer = Trainer(**JOB)
    trainer.step(2)
    with pytest.raises(InputError, match="no `out`"):
        trainer.save()
    assert same_weights(load_model(trainer.save("alone.h5")), trainer.model)
    assert trainer.save("run") == tmp_path / "run/model.h5"
    resumed = Trainer(**JOB, out="run")
    assert resumed.steps == 2 and same_weights(resumed.run(), train(**JOB))


def test_new_labels_keep_the_weights_the_optimiser_and_the_held_out_voxels():
    changed, undisturbed = Trainer(**JOB), Trainer(**JOB)
    changed.step(2), undisturbed.step(2)
    changed.set_labels(label=TWO.copy())
    assert changed.step() == undisturbed.step() and same_weights(changed.model, undisturbed.model)
    with pytest.raises(InputError, match="other output channels"):
        changed.set_labels(label=1 + (TWO > 0) + (OTHER > 0))
    changed.set_labels(label=OTHER)
    assert changed.steps == 3 and same_weights(changed.model, undisturbed.model)
    assert changed.score() != undisturbed.score() and changed.step() != undisturbed.step()
    new, old = (each.model.details["data"]["scored"] for each in (changed, undisturbed))
    assert [(part["start"], part["stop"]) for part in new] == [(part["start"], part["stop"]) for part in old]
    changed.save("run")
    resumed = Trainer(**JOB | {"label": OTHER}, out="run", if_changed="refuse")
    assert resumed.step() == changed.step() and same_weights(resumed.model, changed.model)


def test_new_values_keep_the_units_of_the_network():
    trainer = Trainer(**JOB | {"label": FIELD * 1000, "task": "values"})
    before = trainer.model
    trainer.set_labels(label=FIELD * 1100 + 5)
    assert same_weights(trainer.model, before) and trainer.model.network.layers == before.network.layers


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ({}, {"rate": 0.003}),
        ({"rate": 0.003}, {}),
        ({}, {"label": OTHER}),
        ({"holdout": 0.2}, {"val_image": IMAGE, "val_label": TWO}),
    ],
)
def test_an_edited_cell_trains_afresh_and_keeps_the_earlier_run(cell, tmp_path, first, second):
    earlier, edited = cell(**first), cell(**second)
    fresh = Trainer(**JOB | second)
    fresh.step(3)
    assert same_weights(edited, fresh.model) and same_weights(load_model("run"), edited)
    assert same_weights(cell(**second), edited)
    assert [path.name for path in (tmp_path / "run/earlier").iterdir()] == ["1"]
    assert same_weights(load_model("run/earlier/1"), earlier)
    assert Trainer(**JOB | first, out="run/earlier/1", if_changed="refuse").steps == 3


def test_a_cell_that_fine_tunes_follows_its_parent(cell):
    first, second = (cell(net=Trainer(**JOB, seed=seed).model, widths=None) for seed in (1, 2))
    assert not same_weights(first, second)


def test_a_mistake_or_a_dry_run_leaves_the_earlier_run_in_place(cell, tmp_path, monkeypatch):
    monkeypatch.setattr("znn.engine.training.dry_run.TRIAL", 0)
    earlier, text = cell(), (tmp_path / "run/config.toml").read_text()
    with pytest.raises(InputError, match="nothing to learn"):
        cell(label=TWO * 0)
    cell(rate=0.003, dry_run=True)
    assert same_weights(load_model("run"), earlier) and (tmp_path / "run/config.toml").read_text() == text


def test_the_command_line_refuses_other_settings_and_needs_a_folder(znn, command):
    assert znn(*command, "--steps=1").exit_code == 0
    assert "cannot resume" in znn(*command, "--steps=1", "--rate=0.5").stderr
    assert "--out" in znn(*(word for word in command if not word.startswith("--out"))).stderr


def test_an_idle_trainer_holds_nothing_and_overwrites_no_later_run(cell):
    handlers, idle = list(logging.getLogger("znn").handlers), Trainer(**JOB, out="run")
    idle.step(), idle.save()
    assert logging.getLogger("znn").handlers == handlers
    with ThreadPoolExecutor(1) as pool:
        later = pool.submit(cell, seed=1).result()
    with pytest.raises(InputError, match="another folder"):
        idle.save()
    assert same_weights(load_model(idle.save("other")), idle.model) and same_weights(load_model("run"), later)


def test_time_between_calls_is_not_spent_from_the_budget():
    trainer = Trainer(**JOB | {"steps": None, "minutes": 60}, out="run")
    trainer._loop.budget.started -= 3600
    trainer._idle_since -= 3600
    trainer.step(), trainer.save()
    assert not load_state("run/checkpoint.h5")["finished"]


def test_bench_times_the_step_of_train(monkeypatch):
    steps, step = [], Learner.step
    monkeypatch.setattr(Learner, "step", lambda *given: steps.append(given[1]) or step(*given))
    assert bench_network(Trainer(**JOB).model, "train", repeats=2, threads=1).seconds > 0
    assert steps == [0, 1, 2]
