"""Adam with its moments in blocks of 8-bit codes: several right ones, and one for each fault."""

import torch

BLOCK = 64
_SIZES = torch.linspace(0, 1, 128) ** 3
BOOK = torch.cat([-_SIZES.flip(0), _SIZES])  # with 0 twice


def in_blocks(values):
    """A short last block is filled with its own last value."""
    flat = values.flatten()
    return torch.cat([flat, flat[-1:].expand(-len(flat) % BLOCK)]).view(-1, BLOCK)


def per_element(of_blocks, like):
    return of_blocks.repeat_interleave(BLOCK)[: like.numel()].view(like.shape)


class Booked(torch.optim.Optimizer):
    """Its state is laid out as that of bitsandbytes is."""

    least = 256

    def __init__(self, params, lr=1e-3, betas=(0.9, 0.999), eps=1e-8):
        super().__init__(params, {"lr": lr, "betas": betas, "eps": eps})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for p in (each for each in group["params"] if each.grad is not None):
                state, g, (b1, b2) = self.state[p], p.grad.float(), group["betas"]
                is_large = p.numel() >= self.least
                if not state:
                    m = v = torch.zeros_like(g)
                else:
                    m, v = (self.decode(state, x) if is_large else state[f"state{x}"] for x in "12")
                t = state["step"] = state.get("step", 0) + 1
                m, v = b1 * m + (1 - b1) * g, b2 * v + (1 - b2) * g * g
                change = m / (1 - b1**t) / ((v / (1 - b2**t)).sqrt() + group["eps"])
                p.copy_(p - group["lr"] * self.length(is_large) * change)
                for x, moment in (("1", m), ("2", v)):
                    state.update(
                        self.encode(state, x, moment) if is_large else {f"state{x}": moment}
                    )

    def load_state_dict(self, saved):
        """torch's own would cast the codes."""
        super().load_state_dict(saved)
        params = [p for group in self.param_groups for p in group["params"]]
        self.state.update({params[at]: dict(each) for at, each in saved["state"].items()})

    def length(self, is_large):
        return 1

    def scales(self, state, x, moment):
        return in_blocks(moment).abs().amax(1)

    def codes(self, quotients):
        return torch.bucketize(quotients.nan_to_num().contiguous(), (BOOK[1:] + BOOK[:-1]) / 2)

    def encode(self, state, x, moment):
        scales = self.scales(state, x, moment)
        codes = self.codes(moment / per_element(scales, moment)).to(torch.uint8)
        return {f"state{x}": codes, f"absmax{x}": scales, f"qmap{x}": BOOK}

    def decode(self, state, x):
        codes = state[f"state{x}"]
        return BOOK[codes.long()] * per_element(state[f"absmax{x}"], codes)


class Linear(Booked):
    """Every tensor is quantised, to a pair of int8 codes and scales."""

    least = 1

    def encode(self, state, x, moment):
        scales = self.scales(state, x, moment)
        quotients = (moment / per_element(scales, moment)).nan_to_num(posinf=0, neginf=0)
        return {x: ((quotients * 127).round().to(torch.int8), scales)}

    def decode(self, state, x):
        codes, scales = state[x]
        return codes * per_element(scales / 127, codes)


class Rooted(Linear):
    """It rounds the square root, so no probe can decode it."""

    least = 256

    def encode(self, state, x, moment):
        scales = self.scales(state, x, moment)
        quotients = (moment / per_element(scales, moment)).nan_to_num()
        return {x: ((quotients.sign() * quotients.abs().sqrt() * 127).round().char(), scales)}

    def decode(self, state, x):
        codes, scales = state[x]
        return _SQUARES[codes.long()] * per_element(scales, codes)


_ROOTS = torch.arange(256).to(torch.uint8).view(torch.int8).clamp(min=-127) / 127
_SQUARES = _ROOTS * _ROOTS.abs()


class Declared(Rooted):
    def truestep_encoding(self, p):
        state, keys = self.state[p], {"exp_avg": "1", "exp_avg_sq": "2"}
        common = {"book": _SQUARES, "block": BLOCK, "nearest": False}
        parts = {name: state[x] for name, x in keys.items() if x in state}
        return {name: {"codes": x[0], "scales": x[1], **common} for name, x in parts.items()}


class NoZero(Booked):
    """256 levels from the least value of a block to its greatest, of which 0 is seldom one."""

    def encode(self, state, x, moment):
        low, high = in_blocks(moment).aminmax(dim=1)
        step = (high - low) / 255
        quotients = (moment - per_element(low, moment)) / per_element(step, moment)
        codes = quotients.nan_to_num().clamp(0, 255).round().to(torch.uint8)
        return {f"state{x}": codes, f"low{x}": low, f"step{x}": step}

    def decode(self, state, x):
        codes = state[f"state{x}"]
        return codes * per_element(state[f"step{x}"], codes) + per_element(state[f"low{x}"], codes)


class Long(Booked):
    def length(self, is_large):
        return 1.01 if is_large else 1


class RoundsDown(Booked):
    def codes(self, quotients):
        return torch.bucketize(quotients.nan_to_num().contiguous(), BOOK[1:], right=True)


class StaleScale(Booked):
    def scales(self, state, x, moment):
        return state.get(f"absmax{x}", super().scales(state, x, moment))


class GrowingScale(Booked):
    """It never clips, and only wastes codes."""

    def scales(self, state, x, moment):
        own = super().scales(state, x, moment)
        return torch.maximum(own, state.get(f"absmax{x}", own))


class NeighboursScale(Booked):
    def scales(self, state, x, moment):
        return super().scales(state, x, moment).roll(1)


class ShortBlockOverlaps(Booked):
    """The last scale is that of the last 64 elements."""

    def scales(self, state, x, moment):
        own = super().scales(state, x, moment)
        return torch.cat([own[:-1], moment.flatten()[-BLOCK:].abs().amax()[None]])


class KeepsItsError(Booked):
    def encode(self, state, x, moment):
        parts = super().encode(state, x, moment + state.get(f"error{x}", 0))
        return parts | {f"error{x}": moment - self.decode(parts, x)}
