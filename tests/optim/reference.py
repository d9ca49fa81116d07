"""A short scheduled run over two groups: once through an optimizer, and once in NumPy from the equations."""

import io
import math
from itertools import chain

import numpy as np
import pytest
import torch

import wdd

# Written out from the equations, in terms of λ, α, s and mean(v̂), without wdd's rules.
SHRINK = {
    "l2": lambda lam, alpha, s, v: 0.0,
    "decoupled": lambda lam, alpha, s, v: alpha * s * lam,
    "fixed": lambda lam, alpha, s, v: alpha * lam,
    "absolute": lambda lam, alpha, s, v: lam,
    "independent": lambda lam, alpha, s, v: s * lam,
    "corrected": lambda lam, alpha, s, v: alpha * s * s * lam,
    "scheduled": lambda lam, alpha, s, v: alpha * s * lam / math.sqrt(v),
}
DIRECT = [name for name in SHRINK if name not in ("l2", "scheduled")]
MULTIPLIERS = [0.3, 1.0, 0.9, 0.5, 0.5, 0.1, 0.0, 0.7]
GROUPS = [{"lr": 0.05, "weight_decay": 0.02}, {"lr": 0.01, "weight_decay": 0.3}]
SHAPES = [[(3, 4), (5,)], [(2, 3, 2, 2)]]
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def draw(seed):
    random = np.random.default_rng(seed)
    return [[random.normal(size=shape) for shape in shapes] for shapes in SHAPES]


def train(optimizer_class, rules=None, dtype=torch.float64, device="cpu", resume_at=None, **options):
    """The weights after stepping through MULTIPLIERS with the gradients of `draw`.

    After step `resume_at`, a new optimizer takes over through a saved file.
    """
    params = [[torch.tensor(w, dtype=dtype, device=device, requires_grad=True) for w in ws] for ws in draw(0)]

    def build():
        groups = [{"params": ps, **group} for ps, group in zip(params, GROUPS, strict=True)]
        for group, rule in zip(groups, rules or (), strict=False):
            group["decay"] = rule
        optimizer = optimizer_class(groups, **options)
        return optimizer, torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: [*MULTIPLIERS, 0][step])

    optimizer, scheduler = build()
    for step in range(1, len(MULTIPLIERS) + 1):
        for param, grad in zip(chain(*params), chain(*draw(step)), strict=True):
            param.grad = torch.tensor(grad, dtype=dtype, device=device)
        optimizer.step()
        scheduler.step()
        if step == resume_at:
            saved = through_a_file([optimizer.state_dict(), scheduler.state_dict()])
            optimizer, scheduler = build()
            optimizer.load_state_dict(saved[0])
            scheduler.load_state_dict(saved[1])
    return np.concatenate([p.detach().cpu().double().numpy().ravel() for ps in params for p in ps])


def through_a_file(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def around(inner, **arguments):
    """`wdd.Decayed` around `inner`, built from groups as `wdd.Adam` is."""

    def build(groups, **options):
        decays = [group.pop("weight_decay") for group in groups]
        return wdd.Decayed(inner(groups, weight_decay=0, **arguments), decays, **options)

    return build


def ones(size=1, **arguments):
    weight = torch.ones(size, dtype=arguments.pop("dtype", torch.float64), requires_grad=True, **arguments)
    weight.grad = torch.zeros_like(weight)
    return weight


def decayed_sgd(params, lr=1e-3, **options):
    return wdd.Decayed(torch.optim.SGD(params, lr=lr), **options)


def flat(seed):
    return np.concatenate([w.ravel() for ws in draw(seed) for w in ws])


def transcription(rules, direction, cautious_decay=False, decay_toward="zero", sees_u_at_lr_0=True):
    theta = flat(0)
    anchor = theta * (decay_toward == "init")
    sizes = [sum(math.prod(shape) for shape in shapes) for shapes in SHAPES]
    alpha, lam = (np.repeat([group[key] for group in GROUPS], sizes) for key in ("lr", "weight_decay"))
    in_gradient = np.repeat([rule == "l2" for rule in rules], sizes)
    for t, s in enumerate(MULTIPLIERS, start=1):
        u, mean_v = direction(flat(t) + in_gradient * lam * (theta - anchor), t)
        d = [
            SHRINK[rule](g["weight_decay"], g["lr"], s, mean_v) for rule, g in zip(rules, GROUPS, strict=True)
        ]
        mask = u * (theta - anchor) >= 0 if cautious_decay and (s or sees_u_at_lr_0) else 1
        theta = theta - np.repeat(d, sizes) * mask * (theta - anchor) - alpha * s * u
    return theta


def adam_direction(amsgrad):
    m = v = top = 0.0

    def direction(g, t):
        nonlocal m, v, top
        m, v = 0.8 * m + 0.2 * g, 0.9 * v + 0.1 * g * g
        top = np.maximum(top, v) if amsgrad else v
        v_hat = top / (1 - 0.9**t)
        return m / (1 - 0.8**t) / (np.sqrt(v_hat) + 1e-6), v_hat.mean()

    return direction


def sgd_direction(momentum, nesterov):
    buffer = 0.0

    def direction(g, t):
        nonlocal buffer
        buffer = momentum * buffer + g
        return (g + momentum * buffer if nesterov else buffer), None

    return direction


def lion_direction():
    mean = 0.0

    def direction(g, t):
        nonlocal mean
        u, mean = np.sign(0.9 * mean + 0.1 * g), 0.99 * mean + 0.01 * g
        return u, None

    return direction
