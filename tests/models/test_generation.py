import numpy as np
import pytest
from models.helpers import IDS, LEFT, RIGHT, gpt2, llama, scrambled

import singe
from singe import nn
from singe.models import generation
from singe.transforms.jit import function


def without_cache(model, prompt, count):
    ids = list(prompt)
    for _ in range(count):
        ids.append(model([ids])[0, -1].argmax().item())
    return ids


@pytest.fixture
def compilations(monkeypatch):
    """Counts the programs that generating builds from now on."""
    made = []

    def jit(*args, **options):
        made.append(singe.jit(*args, **options))
        return made[-1]

    generation._programs.cache_clear()
    monkeypatch.setattr(generation, "jit", jit)
    return lambda: sum(compiled.compilations for compiled in made)


@pytest.mark.parametrize("device", ["cpu", "numpy", "torch"])
@pytest.mark.parametrize("make", [gpt2, llama])
def test_the_cache_and_padding_change_nothing(make, device):
    model = make()
    # Padded on the right, on the left, and in the middle.
    ids = np.random.default_rng(0).integers(0, 40, (3, 40))
    mask = np.ones(ids.shape, bool)
    mask[0, 35:] = mask[1, :38] = mask[2, 5:9] = False
    result = model.to(device).train().generate(ids, 6, attention_mask=mask)
    assert result.device == device and result[:, :40].tolist() == ids.tolist()
    for row, prompt, real in zip(result.tolist(), ids, mask, strict=True):
        assert row[40:] == without_cache(model.to("numpy"), prompt[real], 6)[-6:]


@pytest.mark.parametrize("make", [gpt2, llama])
def test_tokens_lengths_weights_and_settings_compile_nothing_new(make, compilations):
    model = make()
    model.generate(IDS, 2)
    assert compilations() == 3  # the prompt, one token, and the choice
    for length, count in [(1, 30), (33, 5), (70, 20), (140, 3)]:
        assert model.generate(np.ones((3, length), int), count).shape == (3, length + count)
    make().generate(IDS, 3, attention_mask=LEFT, eos_token_id=[1, 2])
    assert len(list(model.stream(IDS, 4))) == 4
    assert compilations() == 3
    for options in [{"top_k": 3}, {"top_k": 9, "temperature": 2}, {"top_p": 0.5}]:
        model.generate(IDS, 2, **options)
    assert compilations() == 4


@pytest.mark.parametrize("make", [gpt2, llama])
def test_the_cache_grows_without_a_new_program(make, compilations, monkeypatch):
    monkeypatch.setattr(generation, "_SPARE_POSITIONS", 3)
    model, prompt = make(), [5, 1, 7, 2]
    found = model.generate([prompt], 11, eos_token_id=None)
    assert found.tolist() == [without_cache(model.to("numpy"), prompt, 11)]
    assert compilations() == 3


def test_other_adapters_bring_no_warning_about_compiling(compilations, monkeypatch, recwarn):
    monkeypatch.setattr(function, "_COMPILATIONS_BEFORE_WARNING", 3)
    for rank in (1, 2):
        nn.add_lora(gpt2(), "*.c_attn", rank=rank).generate(IDS, 2)
    assert compilations() == 6 and not recwarn.list


def test_every_position_can_be_used():
    model, prompt = gpt2().to("numpy"), np.random.default_rng(0).integers(0, 40, 145)
    assert model.generate([prompt], 5).tolist() == [without_cache(model, prompt, 5)]
    assert model.generate([prompt[:129]], 21).shape == (1, 150)
    with pytest.raises(ValueError, match="145 tokens and max_new_tokens=6 are more than"):
        model.generate([prompt], 6)


def test_it_stops_when_every_row_has_ended():
    singe.set_default_device("numpy")
    model = gpt2()
    new = model.generate(IDS, 4).numpy()[:, 7:]
    endings = tuple(new[:, 0].tolist())
    model = model.replace({"config": model.config.replace(eos_token_id=endings)})
    assert model.generate(IDS, 4).tolist() == np.hstack([IDS, new[:, :1]]).tolist()
    assert model.generate(IDS, 4, eos_token_id=None).shape == (3, 11)
    assert model.generate(IDS, 0).tolist() == IDS.tolist()


@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ({"temperature": 1}, [1, 4, 2, 3]),
        ({"temperature": 0.5}, [1, 16, 4, 9]),
        ({"temperature": 1e-30}, [0, 1, 0, 0]),
        ({"temperature": 0, "top_k": 3}, [0, 1, 0, 0]),
        ({"top_k": 2}, [0, 4, 0, 3]),
        ({"top_k": 99, "top_p": 1}, [1, 4, 2, 3]),
        ({"top_p": 0.75}, [0, 4, 2, 3]),
        ({"top_p": 0}, [0, 1, 0, 0]),
        ({"top_k": 3, "top_p": 0.75}, [0, 4, 0, 3]),
    ],
    ids=str,
)
def test_samples_follow_their_distribution(options, weights):
    singe.set_default_device("numpy")
    sizes = {"vocab_size": 4, "n_positions": 2, "n_embd": 2, "n_head": 1, "n_layer": 1}
    head = {"lm_head": nn.Linear(2, 4), "lm_head.weight": singe.zeros((4, 2))}
    model = gpt2(**sizes).replace(head | {"lm_head.bias": singe.tensor([1.0, 4, 2, 3]).log()})
    drawn = model.generate(np.zeros((1500, 1), int), 1, **options).numpy()[:, 1]
    shares = np.bincount(drawn, minlength=4) / len(drawn)
    np.testing.assert_allclose(shares, np.divide(weights, sum(weights)), atol=0.04)
    assert ((shares > 0) == np.array(weights, bool)).all()


def test_a_seed_repeats_the_samples_compiled_or_not():
    def sample(model, seed):
        singe.seed(seed)
        return model.generate(IDS, 8, temperature=1.5, top_k=10, top_p=0.9).tolist()

    model = gpt2()
    assert sample(model, 1) == sample(model.to("numpy"), 1) != sample(model, 2)


@pytest.mark.parametrize("make", [gpt2, llama])
def test_a_stream_yields_the_columns_that_generate_adds(make):
    singe.set_default_device("numpy")
    model = make()
    endings = model.generate(IDS, 4, attention_mask=LEFT).numpy()[[0, 1, 2], [7, 9, 8]].tolist()
    for options in [{}, {"eos_token_id": endings}, {"temperature": 2, "top_k": 9}]:
        singe.seed(1)
        new = model.generate(IDS, 6, attention_mask=LEFT, **options)[:, 7:]
        singe.seed(1)
        steps = list(model.stream(IDS, 6, attention_mask=LEFT, **options))
        assert [step.tolist() for step in steps] == new.mT.tolist()
        assert (len(steps) < 6) == ("eos_token_id" in options)
    assert list(model.stream(IDS, 0)) == []


def test_streams_are_lazy_and_independent_but_check_at_once(compilations):
    singe.set_default_device("numpy")
    model = llama()
    first, second = model.stream(IDS, 3), model.stream(IDS[::-1].copy(), 3)
    assert compilations() == 0
    assert [a.tolist() == b.tolist()[::-1] for a, b in zip(first, second, strict=True)] == [
        True
    ] * 3
    with pytest.raises(ValueError, match=r"Llama\.stream: a prompt of 7 tokens"):
        model.stream(IDS, 150)


def test_adapters_take_part():
    singe.set_default_device("numpy")
    base = gpt2()
    adapted = scrambled(nn.add_lora(base, "*.c_attn", "*.c_proj", rank=2))
    merged = nn.merge_lora(adapted)
    assert adapted.generate(IDS, 5).tolist() == merged.generate(IDS, 5).tolist()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_new_tokens": -1}, "max_new_tokens"),
        ({"temperature": -1}, "temperature"),
        ({"temperature": np.inf}, "temperature"),
        ({"top_k": 0}, "top_k"),
        ({"top_p": 1.5}, "top_p"),
        ({"eos_token_id": "."}, "eos_token_id"),
        ({"attention_mask": RIGHT * [[1], [0], [1]]}, "hides all of prompt 1"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_arguments(options, message):
    with pytest.raises(singe.SingeError, match=message):
        gpt2().generate(IDS, **{"max_new_tokens": 2} | options)


def test_it_cannot_be_compiled_from_outside():
    with pytest.raises(singe.SingeError, match="outside jit"):
        singe.jit(lambda model, ids: model.generate(ids, 2))(gpt2(), IDS)
