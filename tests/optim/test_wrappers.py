"""`wdd.Decayed` and `wdd.Combined` act as the single optimizer that PyTorch's tools expect."""

import copy
from functools import partial

import lightning
import pytest
import pytorch_optimizer
import torch
from torch.optim import AdamW, Muon
from torch.optim.lr_scheduler import CosineAnnealingLR

import wdd
from tests.optim.reference import through_a_file

INPUTS = torch.randn(16, 4, generator=torch.Generator().manual_seed(0))


def network():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Tanh(), torch.nn.Linear(8, 2))


def matrices(model):
    return [model[0].weight, model[2].weight]


def biases(model):
    return [model[0].bias, model[2].bias]


def closure_of(model):
    def closure():
        model.zero_grad()
        loss = model(INPUTS.to(model[0].weight.dtype)).square().mean()
        loss.backward()
        return loss

    return closure


def train(model, *optimizers, steps=5):
    schedulers = [CosineAnnealingLR(optimizer, 8) for optimizer in optimizers]
    for _ in range(steps):
        closure_of(model)()
        for each in (*optimizers, *schedulers):
            each.step()
    return torch.nn.utils.parameters_to_vector(model.parameters()).detach()


def muon_beside_adam(model):
    return wdd.Combined(
        [
            wdd.Decayed(Muon(matrices(model), lr=0.02, weight_decay=0), 0.5, decay_toward="init"),
            wdd.Adam(biases(model), lr=0.01, weight_decay=0.3, decay=wdd.PowerRule(1, 0.5)),
        ]
    )


@pytest.mark.parametrize(
    "inner",
    [
        Muon,
        AdamW,
        wdd.Adam,
        torch.optim.Adafactor,
        partial(AdamW, maximize=True),
        pytorch_optimizer.Lion,
        lambda params, **options: pytorch_optimizer.Lookahead(AdamW(params, **options), k=100),
    ],
)
def test_decayed_gives_what_an_optimizers_own_decoupled_decay_does(inner):
    ours, theirs = network(), network()
    found = train(ours, wdd.Decayed(inner(matrices(ours), lr=0.02, weight_decay=0), weight_decay=0.5))
    torch.testing.assert_close(found, train(theirs, inner(matrices(theirs), lr=0.02, weight_decay=0.5)))


@pytest.mark.parametrize("maximize", [False, True])
def test_l2_is_the_inner_optimizers_and_leaves_the_gradients_as_they_were(maximize):
    ours, theirs, inner = network(), network(), partial(torch.optim.RMSprop, maximize=maximize)
    found = train(ours, wdd.Decayed(inner(ours.parameters()), 0.5, "l2"))
    torch.testing.assert_close(found, train(theirs, inner(theirs.parameters(), weight_decay=0.5)))
    torch.testing.assert_close(ours[0].weight.grad, theirs[0].weight.grad)


@pytest.mark.parametrize(
    ("inner", "options", "message"),
    [
        (AdamW, {}, "AdamW has weight_decay 0.01.*weight_decay=0"),
        (torch.optim.ASGD, {}, "lambd=0"),
        (torch.optim.Adam, {"decay": "scheduled"}, "use wdd.Adam"),
        (torch.optim.Adam, {"weight_decay": [0.1, 0.2]}, "one λ, or 1 of them"),
        (list, {}, "wraps a torch optimizer"),
    ],
)
def test_decayed_refuses(inner, options, message):
    with pytest.raises(ValueError, match=message):
        wdd.Decayed(inner(network().parameters()), **options)


@pytest.mark.parametrize(
    "inner",
    [
        pytorch_optimizer.MADGRAD,
        pytorch_optimizer.ScheduleFreeAdamW,
        lambda params: pytorch_optimizer.Lookahead(torch.optim.Adam(params)),
        lambda params: wdd.Combined([pytorch_optimizer.MADGRAD(params)]),
    ],
)
def test_an_optimizer_that_would_undo_the_shrink_gets_only_l2(inner):
    model = network()
    random_state = torch.get_rng_state()
    with pytest.raises(ValueError, match="rebuilds the weights"):
        wdd.Decayed(inner(matrices(model)), weight_decay=0.1)
    assert torch.equal(torch.get_rng_state(), random_state)
    optimizer = wdd.Decayed(inner(matrices(model)), weight_decay=0.1, decay="l2")
    with pytest.raises(ValueError, match="rebuilds the weights"):
        optimizer.add_param_group({"params": [torch.ones(2, requires_grad=True)], "decay": "absolute"})


def sharpness_aware(params):
    return pytorch_optimizer.SAM(params, torch.optim.SGD, rho=0.5, lr=0.1)


@pytest.mark.parametrize(
    "inner",
    [
        partial(torch.optim.LBFGS, max_iter=3, line_search_fn="strong_wolfe"),
        pytorch_optimizer.Fromage,
        lambda params: wdd.Combined([torch.optim.Adafactor(params)]),
        sharpness_aware,
    ],
)
def test_an_update_that_reads_the_weights_sees_them_before_the_decay(inner):
    ours, theirs, start = network().double(), network().double(), network()[0].weight
    for model, optimizer in (
        (ours, wdd.Decayed(inner(matrices(ours)), weight_decay=0.25, decay="absolute")),
        (theirs, inner(matrices(theirs))),
    ):
        closure_of(model)()  # SAM starts from these gradients
        optimizer.step(closure_of(model))
    torch.testing.assert_close(ours[0].weight, theirs[0].weight - 0.25 * start, atol=1e-12, rtol=0)


def test_the_rule_of_one_of_wdds_optimizers_further_inside_does_not_win():
    model = network()
    inner = wdd.Combined([Muon(matrices(model), weight_decay=0), wdd.Adam(biases(model))])
    assert [group["decay"] for group in wdd.Decayed(inner, 0.1, "fixed").param_groups] == ["fixed", "fixed"]


def test_the_exempt_group_stays_exempt():
    optimizer = wdd.Decayed(AdamW(wdd.decay_groups(network()), weight_decay=0), weight_decay=0.1)
    assert [group["weight_decay"] for group in optimizer.param_groups] == [0.1, 0]


def test_an_inner_setting_named_like_one_of_ours_is_kept_for_it():
    class Drifting(torch.optim.Optimizer):
        def step(self):
            self.param_groups[0]["params"][0].data.add_(self.param_groups[0]["decay"])

    weight = torch.ones(1, requires_grad=True)
    weight.grad = torch.zeros(1)
    wdd.Decayed(Drifting([weight], {"lr": 1.0, "decay": 2.0}), weight_decay=0.5).step()
    assert weight.item() == 2.5


def test_an_optimizer_that_calls_the_closure_many_times():
    ours, theirs = network(), network()
    loss = wdd.Decayed(torch.optim.LBFGS(ours.parameters(), max_iter=3)).step(closure_of(ours))
    assert loss == torch.optim.LBFGS(theirs.parameters(), max_iter=3).step(closure_of(theirs))
    assert torch.equal(ours[0].weight, theirs[0].weight)
    with pytest.raises(ValueError, match="l2 cannot"):
        wdd.Decayed(torch.optim.LBFGS(ours.parameters()), 0.1, "l2").step(closure_of(ours))


def test_decayed_takes_over_the_inner_optimizers_state_and_keeps_its_own_decay():
    model = network()
    before = AdamW(model.parameters(), weight_decay=0)
    train(model, before, steps=3)
    after = wdd.Decayed(AdamW(model.parameters(), weight_decay=0), weight_decay=0.1)
    after.load_state_dict(before.state_dict())
    assert torch.equal(after.state[model[0].weight]["exp_avg"], before.state[model[0].weight]["exp_avg"])
    step = after.next_step(after.param_groups[0])
    assert (step.weight_decay, step.index) == (0.1, 3)


def test_combined_is_its_parts_stepped_in_turn():
    ours, theirs = network(), network()
    assert torch.equal(
        train(ours, muon_beside_adam(ours)), train(theirs, *muon_beside_adam(theirs).optimizers)
    )


def test_combined_refuses_a_parameter_in_two_parts():
    model = network()
    with pytest.raises(ValueError, match="two of the optimizers"):
        wdd.Combined([Muon(matrices(model)), AdamW(model.parameters())])


@pytest.mark.parametrize("way", ["file", "deepcopy"])
def test_combined_resumes_bit_for_bit(way):
    model = network()
    optimizer = muon_beside_adam(model)
    train(model, optimizer, steps=3)
    other, resumed = copy.deepcopy((model, optimizer))
    if way == "file":
        resumed = muon_beside_adam(other)
        resumed.load_state_dict(through_a_file(optimizer.state_dict()))
    assert torch.equal(train(model, optimizer), train(other, resumed))
    assert set(resumed.state) == set(other.parameters())


def test_a_step_that_the_scaler_skips_moves_and_decays_nothing():
    model, scaler = network(), torch.amp.GradScaler("cpu")
    optimizer = muon_beside_adam(model)
    for factor in (torch.inf, 1):
        optimizer.zero_grad()
        scaler.scale(model(INPUTS).square().mean() * factor).backward()
        scaler.step(optimizer)
        scaler.update()
    other = network()
    found = torch.nn.utils.parameters_to_vector(model.parameters())
    torch.testing.assert_close(found, train(other, muon_beside_adam(other), steps=1))


@pytest.mark.filterwarnings("ignore")
def test_lightning_steps_schedules_and_resumes_them(tmp_path):
    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = network()

        def training_step(self, batch):
            return self.model(batch).square().mean()

        def configure_optimizers(self):
            optimizer = muon_beside_adam(self.model)
            return [optimizer], [CosineAnnealingLR(optimizer, 8)]

    quiet = dict.fromkeys(
        ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False
    )
    batches = torch.utils.data.DataLoader(INPUTS, batch_size=16)
    first = lightning.Trainer(max_epochs=2, accelerator="cpu", **quiet)
    first.fit(Module(), batches)
    first.save_checkpoint(tmp_path / "last.ckpt")
    second = lightning.Trainer(max_epochs=5, accelerator="cpu", **quiet)
    second.fit(module := Module(), batches, ckpt_path=tmp_path / "last.ckpt")
    model = network()
    found = torch.nn.utils.parameters_to_vector(module.parameters())
    assert torch.equal(found, train(model, muon_beside_adam(model)))
