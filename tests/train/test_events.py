import threading

import pytest
from support.training import at, callback, contents, counter, learner, loaders, numbers, values

import singe
from singe import optim, train

HOOKS = ("on_train_item", "on_train_epoch_end", "on_valid_item", "on_valid_epoch_end")


def recorder(events):
    return callback(**{hook: lambda e, hook=hook: events.append((hook, e)) for hook in HOOKS})


def test_kept_events_tell_of_their_own_moment(mode):
    events, rule = [], optim.SGD(lr=optim.StepDecay(initial=1, every=1, factor=0.5))
    trainer = counter(rule, epochs=2, jit=mode.compiled, callbacks=[recorder(events)])
    trainer.fit(numbers([0, 0]), numbers([0]))
    found = [
        (hook, e.epoch, e.iteration, e.progress, e.step, e.model.w.item(), e.output.loss.item())
        for hook, e in events
    ]
    assert found[5:] == [
        ("on_train_item", 2, 1, 0.5, 3, 1.75, -1.5),
        ("on_train_item", 2, 2, 1, 4, 1.875, -1.75),
        ("on_train_epoch_end", 2, 2, 1, 4, 1.875, -1.75),
        ("on_valid_item", 2, 1, 1, 4, 1.875, -1.875),
        ("on_valid_epoch_end", 2, 1, 1, 4, 1.875, -1.875),
    ]
    first = [event for _, event in events[:5]]
    both = {"train/loss": -0.5, "valid/loss": -1.5}
    assert [e.metrics for e in first] == [{"train/loss": x} for x in (0, -0.5, -0.5)] + [both] * 2
    assert [e.readings["lr"] for e in first] == [1, 0.5, 0.5, 0.5, 0.5]
    assert [e.model.training for e in first] == [True, True, True, False, False]
    assert not any(event.output.loss.tracked for event in first)


def test_parts_of_a_model_that_a_callback_keeps_are_not_spoilt():
    kept = []

    def keep(event):
        layer = event.model[3]
        kept.append((layer, layer.weight, layer.weight.tolist(), threading.current_thread()))

    learner(jit=True, epochs=2, callbacks=[callback(on_train_item=keep)]).fit(*loaders())
    assert len({str(numbers) for _, _, numbers, _ in kept}) == 6
    for layer, weight, expected, thread in kept:
        assert layer.weight.tolist() == weight.tolist() == expected
        assert thread is threading.current_thread()


def test_a_callback_may_use_the_learner_and_draw_without_changing_the_run():
    found = []

    def look(event):
        singe.random.uniform(())
        found.append(trainer.evaluate(loaders()[1])["valid/loss"])

    def compare(event):
        assert trainer.history[-1] == {"epoch": event.epoch, **event.metrics}
        assert found[-1] == event.metrics["valid/loss"]
        found.append(values(trainer.best()))

    hooks = callback(on_train_item=look, on_valid_epoch_end=compare)
    trainer = learner(jit=True, epochs=2, callbacks=[hooks])
    trainer.fit(*loaders())
    learner(jit=True, epochs=2, directory="plain").fit(*loaders())
    assert contents() == contents("plain")
    assert found[-1] == values(trainer.best())


@pytest.mark.parametrize(
    ("hook", "iteration", "updates", "epochs"),
    [
        ("on_train_item", 1, 4, 1),
        ("on_train_item", 3, 6, 2),
        ("on_train_epoch_end", 3, 6, 2),
        ("on_valid_item", 1, 6, 2),
        ("on_valid_epoch_end", 2, 6, 2),
    ],
)
def test_stop_saves_and_returns(hook, iteration, updates, epochs):
    both = numbers([0, 0, 0]), numbers([0, 0])
    trainer = counter(epochs=3, callbacks=[at(2, iteration, hook=hook)])
    assert (trainer.fit(*both).w.item(), len(trainer.history)) == (updates, epochs)
    assert singe.load("run/model.safetensors")["w"].item() == updates
    assert (trainer.fit(*both).w.item(), len(trainer.history)) == (9, 3)


def test_patience_counts_across_restarts_and_finishes_the_run(capsys):
    def fit(**options):
        def valid_step(model, batch):
            return train.Output(singe.tensor([5.0, 6, 3, 4, 3, 7, 1])[int(model.w.item()) - 1])

        trainer = counter(valid_step=valid_step, display="plain", **options)
        return trainer.fit(numbers([0]), numbers([0])).w.item(), trainer.best().w.item()

    assert fit(epochs=4, patience=2) == (4, 3)
    assert fit(epochs=7, patience=2) == (5, 3)
    assert "valid/loss has not improved since epoch 3" in capsys.readouterr().out
    with pytest.warns(singe.SingeWarning, match="finished early.*more patience"):
        assert fit(epochs=7, patience=2) == (5, 3)
    assert fit(epochs=7, patience=4) == (7, 7)


def test_a_variable_that_the_step_names_is_never_stale():
    weight = 1

    def double(event):
        nonlocal weight
        weight *= 2

    hooks = [callback(on_train_epoch_end=double)]
    trainer = counter(
        step=lambda m, _: train.Output(-m.w * weight), epochs=3, jit=True, callbacks=hooks
    )
    assert trainer.fit(numbers([0])).w.item() == 1 + 2 + 4


@pytest.mark.parametrize(
    ("callbacks", "message"),
    [
        ([print], "has none"),
        ([train.TensorBoard], r"Use TensorBoard\(\)"),
        ([callback(on_epoch_end=print)], "one of the methods on_train_item, "),
        ([callback(on_train_item=3)], "on_train_item is not a method"),
        (callback(on_train_item=print), "callbacks must be a list"),
    ],
)
def test_a_callback_that_would_not_be_called_is_refused(callbacks, message):
    with pytest.raises(singe.SingeError, match=message):
        learner(callbacks=callbacks)


def test_a_misspelt_hook_warns_and_an_alias_does_not():
    with pytest.warns(singe.SingeWarning, match="on_valid_iten .* Did you mean on_valid_item"):
        learner(callbacks=[callback(on_train_item=print, on_valid_iten=repr)])
    learner(callbacks=[callback(on_train_item=print, on_item=print, on_valid_item=None)])
