"""Models of transformers with ninetooth's operators, against the same models without."""

import copy
import inspect

import pytest
import torch
import transformers
from conftest import DEVICE
from ninetooth.transformers import MODEL_TYPES, patch
from torch.utils._python_dispatch import TorchDispatchMode


def tiny(model_type="llama"):
    config = transformers.AutoConfig.for_model(
        model_type,
        vocab_size=50,
        hidden_size=32,
        intermediate_size=48,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=8,
        initializer_range=0.2,
    )
    return transformers.AutoModelForCausalLM.from_config(config).to(DEVICE)


def batch(vocabulary=50):
    ids = torch.randint(vocabulary, (2, 9), device=DEVICE)
    mask = torch.ones_like(ids)
    mask[1, :3] = 0
    positions = (mask.cumsum(1) - 1).clamp(min=0)
    labels = ids.masked_fill(positions == 0, -100)
    return {"input_ids": ids, "attention_mask": mask, "position_ids": positions, "labels": labels}


def step(model, inputs, **options):
    """The logits, and then the loss and each gradient."""
    outputs = model(**inputs, **options)
    return outputs.logits, [
        outputs.loss,
        *torch.autograd.grad(outputs.loss, list(model.parameters())),
    ]


def worst_error(got, expected):
    errors = [
        (a.float() - b).abs().max() / b.abs().max() for a, b in zip(got, expected, strict=True)
    ]
    return torch.stack(errors).max().item()


def check(model, inputs, tolerance):
    logits, expected = step(model, inputs)
    patched_logits, got = step(patch(model).eval(), inputs)
    no_logits, fused = step(model.train(), inputs)
    errors = [
        worst_error([patched_logits], [logits]),
        worst_error(got, expected),
        worst_error(fused, expected),
    ]
    print("errors of the logits, the gradients, and those of the fused loss:", errors)
    assert no_logits is None and all(error < tolerance for error in errors)


@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_logits_and_gradients(model_type):
    check(tiny(model_type), batch(), 1e-4)


def test_smollm2():
    try:
        model = transformers.AutoModelForCausalLM.from_pretrained(
            "HuggingFaceTB/SmolLM2-135M-Instruct", dtype=torch.float32
        )
    except OSError as error:
        pytest.skip(f"it needs the model: {error}")
    check(model.to(DEVICE), batch(49_152), 1e-3)


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.names.update([function.name()] if function.namespace == "ninetooth" else [])
        return function(*args, **(kwargs or {}))


def operators(model):
    with Recorder() as recorder:
        model(**batch())
    return {name.removeprefix("ninetooth::") for name in recorder.names}


def test_only_that_model_and_its_copies_change():
    model, layers = patch(tiny()), {"rms_norm", "rotate", "swiglu_forward"}
    assert operators(model) == operators(copy.deepcopy(model)) == layers | {"linear_cross_entropy"}
    assert operators(patch(model, fused_loss=False)) == layers | {"cross_entropy"}
    assert operators(tiny()) == set()
    assert inspect.signature(model.forward) == inspect.signature(tiny().forward)
    with pytest.raises(ValueError, match="`model`"):
        patch(torch.nn.Linear(1, 1))


def test_the_trainers_options_autocast_checkpointing_and_generation():
    model, inputs = tiny(), batch()
    _, expected = step(model, inputs, num_items_in_batch=5)
    tokens = model.eval().generate(inputs["input_ids"][:1], max_new_tokens=4, do_sample=False)
    assert torch.equal(
        patch(model).generate(inputs["input_ids"][:1], max_new_tokens=4, do_sample=False), tokens
    )
    model.train().gradient_checkpointing_enable()
    assert worst_error(step(model, inputs, num_items_in_batch=torch.tensor(5))[1], expected) < 1e-4
    with torch.autocast(DEVICE, torch.bfloat16):
        assert worst_error(step(model, inputs, num_items_in_batch=5)[1], expected) < 0.1


def test_it_compiles_as_one_graph():
    model, ids = tiny(), batch()["input_ids"]
    inputs = {"input_ids": ids, "labels": ids, "use_cache": False}
    _, expected = step(model, inputs)
    _, got = step(torch.compile(patch(model), fullgraph=True, backend="aot_eager"), inputs)
    assert worst_error(got, expected) < 1e-4
