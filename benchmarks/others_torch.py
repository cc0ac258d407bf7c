"""The jobs of others.py as a PyTorch user writes them."""

import torch
from torch import nn
from torch.nn import functional as F


class Apply(nn.Module):
    def __init__(self, fn, *parts):
        super().__init__()
        self.fn, self.parts = fn, nn.ModuleList(parts)

    def forward(self, x):
        return self.fn(x, *self.parts)


def _on_images(model, rows):
    last = torch.channels_last
    return model.to(memory_format=last), torch.randn(rows, 3, 48, 48).contiguous(memory_format=last)


def text_conv(width):
    n = int(96 * width)
    start = nn.Embedding(15_000, n), nn.Dropout(0.3), Apply(lambda x: x.transpose(1, 2))
    middle = nn.Conv1d(n, n, 5), nn.ReLU(), nn.MaxPool1d(3), nn.Conv1d(n, n, 5), nn.ReLU(), Apply(lambda x: x.amax(2))
    model = nn.Sequential(*start, *middle, nn.Linear(n, n), nn.ReLU(), nn.Linear(n, 4))
    return model, torch.randint(15_000, (48 * 12, 200)), torch.randint(4, (48 * 12,)), 48, F.cross_entropy


def unet(width):
    n = int(16 * width)

    def forward(x, first, second, bottom, up_second, mix_second, up_first, mix_first, head):
        a = first(x).relu()
        b = second(F.max_pool2d(a, 2)).relu()
        x = mix_second(torch.cat([up_second(bottom(F.max_pool2d(b, 2)).relu()), b], 1)).relu()
        return head(mix_first(torch.cat([up_first(x), a], 1)).relu())

    def conv(a, b):
        return nn.Conv2d(a, b, 3, padding=1)

    down = conv(3, n), conv(n, 2 * n), conv(2 * n, 4 * n)
    up = nn.ConvTranspose2d(4 * n, 2 * n, 3, 2, 1, 1), conv(4 * n, 2 * n), nn.ConvTranspose2d(2 * n, n, 2, 2)
    model = Apply(forward, *down, *up, conv(2 * n, n), nn.Conv2d(n, 3, 1))
    return *_on_images(model, 16 * 8), torch.randint(3, (16 * 8, 48, 48)), 16, F.cross_entropy


def depthwise(width):
    n = int(24 * width)

    def unit(a, b, size=1, stride=1, groups=1):
        return nn.Conv2d(a, b, size, stride, size // 2, groups=groups, bias=False), nn.BatchNorm2d(b)

    def block(a, b, stride):
        wide = 4 * a
        body = nn.Sequential(*unit(a, wide), nn.ReLU6(), *unit(wide, wide, 3, stride, wide), nn.ReLU6(), *unit(wide, b))
        return Apply(lambda x, body: x + body(x), body) if stride == 1 else body

    blocks = block(n, n, 1), block(n, 2 * n, 2), block(2 * n, 2 * n, 1)
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(2 * n, 10)
    model = nn.Sequential(*unit(3, n, 3, 2), nn.ReLU6(), *blocks, *head)
    return *_on_images(model, 32 * 8), torch.randint(10, (32 * 8,)), 32, F.cross_entropy


def masked_bilstm(width):
    n, rows = int(80 * width), 32 * 16

    def forward(x, embed, rnn, head):
        packed = nn.utils.rnn.pack_padded_sequence(embed(x), (x > 0).sum(1), batch_first=True, enforce_sorted=False)
        return head(torch.cat(list(rnn(packed)[1][0]), 1))

    rnn = nn.LSTM(n, n, batch_first=True, bidirectional=True)
    x = torch.randint(1, 8000, (rows, 80)) * (torch.arange(80) < torch.randint(40, 81, (rows, 1)))
    model = Apply(forward, nn.Embedding(8000, n), rnn, nn.Linear(2 * n, 5))
    return model, x, torch.randint(5, (rows,)), 32, F.cross_entropy


def decoder(width):
    n, words, mask = 4 * int(32 * width), 16_000, nn.Transformer.generate_square_subsequent_mask(48)

    def block():
        layer = nn.TransformerEncoderLayer(n, 4, 4 * n, 0.0, batch_first=True, norm_first=True)
        return Apply(lambda x, layer: layer(x, mask, is_causal=True), layer)

    def loss(scores, labels):
        return F.cross_entropy(scores.flatten(0, 1), labels.flatten())

    model = nn.Sequential(nn.Embedding(words, n), block(), block(), nn.Linear(n, words))
    return model, torch.randint(words, (16 * 4, 48)), torch.randint(words, (16 * 4, 48)), 16, loss


def recommender(width):
    n, rows = int(48 * width), 512 * 16

    def forward(x, users, items, head):
        user, item = users(x[:, 0]), items(x[:, 1])
        return head(torch.cat([user, item, user * item], 1))

    head = nn.Sequential(nn.Linear(3 * n, 128), nn.ReLU(), nn.Linear(128, 64), nn.ReLU(), nn.Linear(64, 1))
    x = torch.stack([torch.randint(200_000, (rows,)), torch.randint(50_000, (rows,))], 1)
    model = Apply(forward, nn.Embedding(200_000, n), nn.Embedding(50_000, n), head)
    return model, x, torch.randint(2, (rows, 1)).float(), 512, F.binary_cross_entropy_with_logits


def custom_cell(width):
    n = int(56 * width)

    def forward(x, gate, candidate, norm, head):
        states = [x.new_zeros(len(x), n)]
        for step in x.unbind(1):
            h = states[-1]
            forget = gate(torch.cat([step, h], 1)).sigmoid()
            states.append(h + forget * (norm(candidate(torch.cat([step, forget * h], 1))).tanh() - h))
        return head(torch.stack(states[1:], 1))

    x = torch.randn(64 * 32, 60, 12)
    model = Apply(forward, nn.Linear(12 + n, n), nn.Linear(12 + n, n), nn.LayerNorm(n), nn.Linear(n, 3))
    return model, x, x[..., :3].tanh(), 64, F.mse_loss


def headline(width):
    n = int(32 * width)

    def forward(points, gru, lstm, wide, head, keypoints, vectors):
        windows = F.pad(points[:, :24], (0, 0, 0, 3)).unfold(1, 4, 1).transpose(2, 3).flatten(0, 1)
        codes = lstm(gru(windows)[0])[0][:, -1]
        amounts = head(wide(codes.reshape(-1, 24 * n)).view(-1, 2 * n, 4).amax(-1))
        for amount, keypoint, vector in zip(amounts.unbind(1), keypoints.weight, vectors.weight, strict=True):
            bump = (-1.5 * (points - keypoint).square().sum(-1, keepdim=True)).exp()
            points = points + amount[:, None, None] * bump * vector
        return points

    cells = nn.GRU(3, n, batch_first=True), nn.LSTM(n, n, batch_first=True)
    model = Apply(forward, *cells, nn.Linear(24 * n, 8 * n), nn.Linear(2 * n, 8), nn.Linear(3, 8), nn.Linear(3, 8))
    x = torch.randn(32 * 32, 100, 3)
    return model, x, 1.1 * x, 32, F.mse_loss
