"""What the kernels share: float32 registers, loads of tiles, and the switch of one fault."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import torch


def _truncate(x, bits):
    return (x.contiguous().view(torch.int32) & -(1 << 23 - bits)).view(torch.float32)


@dataclass
class Machine:
    """`site` confines the fault to where `position` agrees with it, and its `row` to one row."""

    dtype: torch.dtype
    rows: int
    columns: int
    splits: int = 3
    multiply: Callable = torch.matmul
    switch: str = ""
    site: dict = field(default_factory=dict)
    position: dict = field(default_factory=dict)

    def correct(self):
        return replace(self, switch="", position={})

    def each(self, axis, items):
        """Enumerates the tiles of a loop, and keeps `position` at the current one."""
        for index, item in enumerate(items):
            self.position[axis] = index
            yield index, item

    def on(self, switch):
        return switch == self.switch and all(
            self.position.get(axis) == at for axis, at in self.site.items() if axis != "row"
        )

    def pick(self, switch, right, wrong):
        if not self.on(switch):
            return right
        if "row" not in self.site:
            return wrong
        right, wrong = torch.broadcast_tensors(torch.as_tensor(right), torch.as_tensor(wrong))
        if self.site["row"] >= right.shape[max(right.ndim - 2, 0)]:
            return right
        row, mixed = (*[0] * (right.ndim - 2), self.site["row"]), right.clone()
        mixed[row] = wrong[row]
        return mixed

    def round(self, x):
        return x.to(self.dtype).float()

    def narrow(self, switch, x):
        return self.round(x) if self.on(switch) else x

    def cast(self, switch, x, dtype):
        """A hard-coded cast, which is no fault in the dtype that it was written for."""
        return x.to(dtype).float() if self.on(switch) and dtype != self.dtype else x

    def dot(self, a, b):
        """Operands in the dtype, and a float32 sum."""
        a, b = self.round(a), self.round(b)
        if self.on("tf32-operands"):
            a, b = _truncate(a, 10), _truncate(b, 10)
        return self.multiply(a, b)

    def store(self, x):
        if self.on("store-truncates") and self.dtype != torch.float32:
            x = _truncate(x, 7 if self.dtype == torch.bfloat16 else 10)
        return x.to(self.dtype)

    def load(self, x, dim, size, fill=0.0, unmasked=""):
        """Whole tiles along `dim`. Past the end is `fill`, or if `unmasked` is on, what follows."""
        shape = list(x.shape)
        shape[dim] += -shape[dim] % size
        if unmasked and self.on(unmasked):
            x = x.contiguous()
            memory = x.flatten().repeat(2 + size // x.shape[dim])
            return memory.as_strided(shape, x.stride()).split(size, dim)
        padded = torch.full(shape, fill)
        padded.narrow(dim, 0, x.shape[dim]).copy_(x)
        return padded.split(size, dim)


def join(tiles, dim, length):
    return torch.cat(list(tiles), dim).narrow(dim, 0, length)


def row_sums(m, x, name):
    """Each lane adds its own column of the tiles, and then the lanes are added."""
    tiles = m.load(x, -1, m.columns, unmasked=f"{name}-reads-past-row")
    lanes = torch.zeros_like(tiles[0])
    for _, tile in m.each("j", m.pick(f"{name}-drops-partial-tile", tiles, tiles[:-1])):
        lanes = m.narrow(f"narrow-{name}", m.pick(f"{name}-overwritten", lanes, 0) + tile)
    # A missing barrier lets the first warp read the last one's part before it is written.
    lost = m.pick(f"{name}-loses-a-warp", 0, lanes[..., -32:].sum(-1, keepdim=True))
    return lanes.sum(-1, keepdim=True) - lost


def column_sums(m, x, name):
    """Each block of rows writes a float32 part, and a second kernel adds the parts."""
    blocks = m.load(x, 0, m.rows, unmasked=f"{name}-reads-past-end")
    total = torch.zeros(x.shape[1])
    for _, block in m.each("i", m.pick(f"{name}-drops-partial-block", blocks, blocks[:-1])):
        part = m.pick(f"{name}-loses-an-update", block, 0 * block).sum(0)
        part = m.narrow(f"narrow-{name}-parts", part)
        total = m.narrow(f"narrow-{name}", m.pick(f"{name}-overwritten", total, 0) + part)
    return total
