"""Published models after `accelerate`. They are downloaded, and need timm and transformers."""

import copy

import pytest
import torch
from comparison import assert_all_close

from hotlayers import accelerate


def accelerated(model):
    lines = []
    return accelerate(copy.deepcopy(model), report=lines.append), [
        line.split(": ")[1] for line in lines
    ]


def test_resnet():
    plain = pytest.importorskip("timm").create_model("resnet50.a1_in1k", pretrained=True).eval()
    model, outcomes = accelerated(plain)
    assert sum(each.startswith("fused") for each in outcomes) == len(outcomes) == 53
    images = torch.randn(2, 3, 224, 224)
    with torch.no_grad():
        assert_all_close([model(images)], [plain(images)], 1e-5)


def test_gpt2():
    transformers = pytest.importorskip("transformers")
    plain = transformers.AutoModelForCausalLM.from_pretrained("openai-community/gpt2").eval()
    model, outcomes = accelerated(plain)
    assert outcomes == ["replaced by hotlayers.nn.LayerNorm"] * 25
    tokens = torch.randint(50257, (2, 40))
    with torch.no_grad():
        assert_all_close([model(tokens).logits], [plain(tokens).logits], 1e-5)
