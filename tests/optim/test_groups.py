import pytest
import timm
import torch
from timm.optim import param_groups_weight_decay
from torch import nn

import wdd


def exempt(model, *arguments, **options):
    params = {id(param) for param in wdd.decay_groups(model, *arguments, **options)[-1]["params"]}
    return {name for name, param in model.named_parameters() if id(param) in params}


def test_decay_groups_exempt_biases_and_norms():
    model = nn.Sequential(nn.Conv2d(1, 2, 3), nn.BatchNorm2d(2), nn.LayerNorm([2, 2]))
    groups = wdd.Adam(wdd.decay_groups(model), weight_decay=0.1).param_groups
    assert [(group["weight_decay"], len(group["params"])) for group in groups] == [(0.1, 1), (0, 5)]
    assert groups[0]["params"][0] is model[0].weight


@pytest.mark.parametrize("name", ["vit_tiny_patch16_224", "swin_tiny_patch4_window7_224"])
def test_what_a_timm_model_lists_is_exempt_as_in_timm_also_inside_another_module(name):
    with torch.device("meta"):
        model = timm.create_model(name)
    theirs = param_groups_weight_decay(model, 0.1, no_weight_decay_list=model.no_weight_decay())[0]["params"]
    ours = wdd.decay_groups(nn.Sequential(model))[1]["params"]
    assert set(ours) == set(theirs)
    assert exempt(model, ask_model=False) < exempt(model)


def test_keywords_that_a_model_lists_are_exempt():
    model = nn.ModuleDict({"rpb_mlp": nn.Linear(2, 2, bias=False), "head": nn.Linear(2, 2, bias=False)})
    model.no_weight_decay_keywords = lambda: {"rpb", "absent"}
    assert exempt(model) == {"rpb_mlp.weight"}


@pytest.mark.parametrize("patterns", [["wte.*"], "wte.*", ["head.weight"]])
def test_a_pattern_exempts_a_tied_weight_by_either_name(patterns):
    model = nn.ModuleDict({name: nn.Linear(2, 2, bias=False) for name in ("wte", "body", "head")})
    model.head.weight = model.wte.weight
    assert exempt(model, patterns) == {"wte.weight"}


def test_a_pattern_that_matches_nothing_is_refused():
    model = nn.ModuleDict({"wpe": nn.Embedding(2, 2)})
    with pytest.raises(ValueError, match=r"'\*\.wpe\.\*' matches no parameter.*wpe\.weight"):
        wdd.decay_groups(model, exempt=["wpe.*", "*.wpe.*"])


def test_a_model_may_list_its_exempt_parameters_in_an_attribute():
    model = torch.nn.Linear(2, 2, bias=False)
    model.no_weight_decay = {"weight"}
    assert [group["name"] for group in wdd.decay_groups(model)] == ["exempt"]
