"""The workloads in PyTorch. Each model's `forward` takes a batch and returns one loss to lower."""

import torch
import workloads
from torch import nn
from torch.nn import functional
from workloads import BLOCKS, CLASSES, DEPTH, HEADS, LENGTH, TOKENS, UNITS, WIDTH


class Classifier(nn.Sequential):
    def forward(self, x, y):
        x = x.permute(0, 3, 1, 2).float() if x.ndim == 4 else x
        return functional.cross_entropy(super().forward(x), y.long())


def mlp():
    hidden = [layer for _ in range(5) for layer in (nn.Linear(256, 256), nn.ReLU())]
    return Classifier(*hidden, nn.Dropout(0.1), nn.Linear(256, CLASSES))


def jpeg():
    features = 16 * (workloads.JPEG_INPUT // 4) ** 2
    head = nn.Linear(features, workloads.JPEG_CLASSES)
    return Classifier(Scaled(), nn.Conv2d(3, 16, 4, 4), nn.ReLU(), nn.Flatten(), head)


class Scaled(nn.Module):
    def forward(self, x):
        return x / 255


def convolve(before, after, kernel, stride=1):
    convolution = nn.Conv2d(before, after, kernel, stride, (kernel - 1) // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(after))


class Block(nn.Module):
    def __init__(self, filters, stride):
        super().__init__()
        first = convolve(filters // stride, filters, 3, stride)
        self.branch = nn.Sequential(first, nn.ReLU(True), convolve(filters, filters, 3))
        self.skip = nn.Identity() if stride == 1 else convolve(filters // 2, filters, 1, 2)

    def forward(self, x):
        return (self.branch(x) + self.skip(x)).relu_()


def resnet():
    blocks = [
        Block(WIDTH << stage, 2 if stage and not i else 1) for stage in range(4) for i in range(2)
    ]
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8 * WIDTH, CLASSES)
    return Classifier(convolve(3, WIDTH, 3), nn.ReLU(True), *blocks, *head)


class Dcgan(nn.Module):
    def __init__(self):
        super().__init__()
        up = []
        for before, after in ((128, 64), (64, 32), (32, 3)):
            spread = nn.ConvTranspose2d(before, after, 4, 2, 1, bias=after == 3)
            up += [nn.BatchNorm2d(before), nn.ReLU(True), spread]
        start = nn.Linear(100, 2048, bias=False), nn.Unflatten(1, (128, 4, 4))
        self.generator = nn.Sequential(*start, *up, nn.Tanh())
        down = [nn.Conv2d(3, 32, 4, 2, 1), convolve(32, 64, 4, 2), convolve(64, 128, 4, 2)]
        down = [layer for one in down for layer in (one, nn.LeakyReLU(0.2))]
        self.discriminator = nn.Sequential(*down, nn.Flatten(), nn.Dropout(0.3), nn.Linear(2048, 1))

    def forward(self, real):
        """Back-propagates the generator's loss itself, as far as the generated pictures."""
        fake = self.generator(torch.randn(len(real), 100, device=real.device))
        shown = fake.detach().requires_grad_()
        of_real = self.discriminator(real.permute(0, 3, 1, 2) / 127.5 - 1)
        of_fake = self.discriminator(shown)
        fooled = functional.softplus(-of_fake).mean()
        (towards,) = torch.autograd.grad(fooled, shown, retain_graph=True)
        told = functional.softplus(-of_real) + functional.softplus(of_fake)
        return told.mean() + (fake * towards).sum()


class Translator(nn.Module):
    def __init__(self):
        super().__init__()
        self.sources, self.words = nn.Embedding(TOKENS, UNITS), nn.Embedding(TOKENS, UNITS)
        self.reader = nn.GRU(UNITS, UNITS, batch_first=True, bidirectional=True)
        self.cell, self.dropout = nn.GRUCell(2 * UNITS, UNITS), nn.Dropout(0.25)
        self.memory, self.readout = nn.LayerNorm(UNITS), nn.LayerNorm(UNITS)
        self.keys = nn.Linear(UNITS, UNITS, bias=False)
        self.first, self.attend = nn.Linear(2 * UNITS, UNITS), nn.Linear(2 * UNITS, UNITS)

    def forward(self, source, target):
        embedded, lengths = self.dropout(self.sources(source)), (source != 0).sum(1).cpu()
        packed = nn.utils.rnn.pack_padded_sequence(embedded, lengths, True, enforce_sorted=False)
        read, last = self.reader(packed)
        read = nn.utils.rnn.pad_packed_sequence(read, True, total_length=LENGTH)[0]
        memory = self.memory(read[..., :UNITS] + read[..., UNITS:] + embedded / 2)
        keys, state = self.keys(memory), self.first(torch.cat(tuple(last), 1)).tanh()
        attended = [torch.zeros_like(state)]
        for word in self.words(functional.pad(target[:, :-1], (1, 0))).unbind(1):
            state = self.cell(self.dropout(torch.cat([word, attended[-1]], 1)), state)
            scores = (state[:, None] * keys).sum(2) * UNITS**-0.5
            weights = scores.masked_fill(source == 0, -1e9).softmax(1)
            context = (weights[..., None] * memory).sum(1)
            attended.append(self.attend(torch.cat([context, state], 1)).tanh())
        hidden = self.dropout(self.readout(torch.stack(attended[1:], 1))) * UNITS**-0.5
        logits = hidden.flatten(0, 1) @ self.words.weight.T
        return functional.cross_entropy(
            logits, target.flatten().long(), ignore_index=0, label_smoothing=0.1
        )


class Mean(nn.Module):
    def forward(self, x):
        return x.mean(1)


def transformer():
    blocks = [
        nn.TransformerEncoderLayer(DEPTH, HEADS, 4 * DEPTH, 0.1, batch_first=True)
        for _ in range(BLOCKS)
    ]
    for block in blocks:  # As in Keras's, only the two results are dropped out.
        block.self_attn.dropout, block.dropout = 0.0, nn.Identity()
    return Classifier(nn.Embedding(TOKENS, DEPTH), *blocks, Mean(), nn.Linear(DEPTH, CLASSES))


MODELS = {
    "mlp": mlp,
    "resnet": resnet,
    "dcgan": Dcgan,
    "translator": Translator,
    "transformer": transformer,
    "jpeg": jpeg,
}
