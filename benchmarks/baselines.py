"""Stock PyTorch training loops to time wdd against. They use nothing from wdd, and train with AdamW.

Images are uint8 (count, height, width, 3). Labels and tokens are int64.
"""

import warnings
from collections.abc import Callable, Iterator

import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms

# CIFAR-10's. The values make no difference to the time.
MEAN, STD = (0.4914, 0.4822, 0.4465), (0.2470, 0.2435, 0.2616)


class _Images(Dataset):
    """Serves one image at a time through PIL, as `torchvision.datasets.CIFAR10` does."""

    def __init__(self, images: Tensor, labels: Tensor) -> None:
        self.images, self.labels = images.numpy(), labels.tolist()
        self.transform = transforms.Compose([transforms.ToTensor(), transforms.Normalize(MEAN, STD)])

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        return self.transform(Image.fromarray(self.images[index])), self.labels[index]


class Plain:
    """The usual research script: a 4-worker DataLoader, float32, and the loss read at every step."""

    def __init__(
        self,
        train_images: Tensor,
        train_labels: Tensor,
        test_images: Tensor,
        test_labels: Tensor,
        batch_size: int,
        make_network: Callable[[], nn.Module],
        device: torch.device | str,
    ) -> None:
        self.train_set, self.test_set = _Images(train_images, train_labels), _Images(test_images, test_labels)
        self.batch_size = batch_size
        self.device = torch.device(device)
        self.network = make_network().to(self.device)
        self.optimizer = torch.optim.AdamW(self.network.parameters())

    def epoch(self) -> float:
        """Train for one epoch, and return the test error as a fraction."""
        self.network.train()
        self.train_loss = 0.0
        for images, labels in self._batches(self.train_set, shuffle=True):
            self.optimizer.zero_grad()
            loss = F.cross_entropy(self.network(images), labels)
            loss.backward()
            self.optimizer.step()
            self.train_loss += loss.item() * len(labels) / len(self.train_set)
        self.network.eval()
        with torch.no_grad():
            batches = self._batches(self.test_set, shuffle=False)
            wrong = sum((self.network(images).argmax(1) != labels).sum().item() for images, labels in batches)
        return wrong / len(self.test_set)

    def _batches(self, dataset: _Images, shuffle: bool) -> Iterator[tuple[Tensor, Tensor]]:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "This DataLoader will create")  # More workers than cores.
            loader = iter(DataLoader(dataset, self.batch_size, shuffle, num_workers=4))
        return ((images.to(self.device), labels.to(self.device)) for images, labels in loader)


class Tuned:
    """An expert's loop: data normalised once on the device, channels-last, fused AdamW, and no waiting.

    `bfloat16` is a choice on a CPU. On CUDA it always adds that, with cuDNN's benchmarking and, when
    `compiled`, CUDA graphs. Time each setting, and keep the fastest. Omit the first epoch, which compiles,
    and on CUDA the next two, which record the graphs of the short last batches.
    """

    def __init__(
        self,
        train_images: Tensor,
        train_labels: Tensor,
        test_images: Tensor,
        test_labels: Tensor,
        batch_size: int,
        make_network: Callable[[], nn.Module],
        device: torch.device | str,
        compiled: bool = False,
        bfloat16: bool = False,
    ) -> None:
        self.batch_size = batch_size
        self.device = torch.device(device)
        self.cuda = self.device.type == "cuda"
        self.bfloat16 = bfloat16 or self.cuda
        self.train_images, self.train_labels = self._normalised(train_images), train_labels.to(self.device)
        self.test_images, self.test_labels = self._normalised(test_images), test_labels.to(self.device)
        self.network = make_network().to(self.device, memory_format=torch.channels_last)
        self.optimizer = torch.optim.AdamW(self.network.parameters(), fused=True)
        if self.cuda:
            torch.backends.cudnn.benchmark = True
        mode = "reduce-overhead" if self.cuda else None
        self.loss, self.count_wrong = (
            torch.compile(function, mode=mode, dynamic=False) if compiled else function
            for function in (self._loss, self._count_wrong)
        )

    def epoch(self) -> float:
        """Train for one epoch, and return the test error as a fraction."""
        self.network.train()
        for batch in torch.randperm(len(self.train_labels), device=self.device).split(self.batch_size):
            self.optimizer.zero_grad()
            self.loss(self.train_images.index_select(0, batch), self.train_labels[batch]).backward()
            self.optimizer.step()
        self.network.eval()
        batches = zip(
            self.test_images.split(self.batch_size), self.test_labels.split(self.batch_size), strict=True
        )
        with torch.no_grad():
            wrong = sum(self.count_wrong(images, labels) for images, labels in batches)
        return int(wrong) / len(self.test_labels)

    def _normalised(self, images: Tensor) -> Tensor:
        mean, std = (255 * torch.tensor(values, device=self.device) for values in (MEAN, STD))
        normalised = images.to(self.device, torch.float32).sub_(mean).div_(std)
        return normalised.bfloat16() if self.bfloat16 else normalised

    def _logits(self, images: Tensor) -> Tensor:
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self.bfloat16):
            return self.network(images.permute(0, 3, 1, 2)).float()

    def _loss(self, images: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(self._logits(images), labels)

    def _count_wrong(self, images: Tensor, labels: Tensor) -> Tensor:
        return (self._logits(images).argmax(1) != labels).sum()


class TunedText:
    """An expert's loop for a language model: tokens on the device, clipping, fused AdamW, and no waiting."""

    def __init__(
        self,
        train_tokens: Tensor,
        test_windows: Tensor,
        steps: int,
        batch_size: int,
        make_network: Callable[[], nn.Module],
        device: torch.device | str,
        compiled: bool = False,
        bfloat16: bool = False,
    ) -> None:
        """Each row of `test_windows` is a window and the token after it."""
        self.steps, self.batch_size, self.device = steps, batch_size, torch.device(device)
        cuda = self.device.type == "cuda"
        self.bfloat16 = bfloat16 or cuda
        self.test_windows = test_windows.to(device)
        self.train_windows = train_tokens.to(device).unfold(0, test_windows.shape[1], 1)
        self.network = make_network().to(device)
        self.weights = list(self.network.parameters())
        self.optimizer = torch.optim.AdamW(self.weights, fused=True)
        mode = "reduce-overhead" if cuda else None
        self.loss = torch.compile(self._loss, mode=mode, dynamic=False) if compiled else self._loss

    def epoch(self) -> float:
        """Train for `steps`, and return the test loss."""
        self.network.train()
        for starts in torch.randint(
            len(self.train_windows), (self.steps, self.batch_size), device=self.device
        ):
            self.optimizer.zero_grad()
            self.loss(self.train_windows[starts]).backward()
            nn.utils.clip_grad_norm_(self.weights, 1.0, foreach=True)
            self.optimizer.step()
        self.network.eval()
        with torch.no_grad():
            total = sum(self.loss(batch) * len(batch) for batch in self.test_windows.split(self.batch_size))
        return float(total) / len(self.test_windows)

    def _loss(self, windows: Tensor) -> Tensor:
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self.bfloat16):
            return F.cross_entropy(self.network(windows[:, :-1]).flatten(0, 1), windows[:, 1:].flatten())
