"""Networks: plain `torch.nn.Module`s that know nothing of training."""
