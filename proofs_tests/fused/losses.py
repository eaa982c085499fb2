"""Losses over a vocabulary. Their outputs are float32 in every dtype."""

import math

import torch
import torch.nn.functional as F
from tiled.kernels.machine import row_sums

from fused.kernel import subject
from fused.tiles import logsumexp, matmul, tail, tiles


def _targets(rows, classes):
    target = torch.randint(classes, (rows,))
    target[0], target[-1] = 0, classes - 1
    return target


def plain_linear_cross_entropy(hidden, weight, target, cap=30.0, z_loss=0.0, ignore_index=-100):
    logits = cap * torch.tanh((hidden @ weight.T).float() / cap)
    loss = F.cross_entropy(logits, target, ignore_index=ignore_index)
    kept = target != ignore_index
    return loss + z_loss * logits[kept].logsumexp(-1).square().mean()


def _head(normal, rows=203, width=96, classes=2003):
    hidden, weight = normal(rows, width), 2 * normal(classes, width) / width**0.5
    target = _targets(rows, classes)
    target[1:-1:9] = -100
    return hidden, weight, target


@subject(
    plain_linear_cross_entropy,
    _head,
    forward="mean-counts-ignored-rows z-loss-on-ignored-rows",
    backward="cap-slope-missing z-gradient-not-doubled narrow-dweight",
    output_dtype=torch.float32,
    cap=30.0,
    z_loss=1e-3,
    ignore_index=-100,
)
def linear_cross_entropy(m, hidden, weight, target, cap, z_loss, ignore_index):
    """The gradients are made chunk by chunk in the forward pass, and only scaled in the other."""
    kept = (target != ignore_index)[:, None]
    count = m.pick("mean-counts-ignored-rows", kept.sum(), len(kept))
    loss, dhidden, dweight = 0, torch.empty_like(hidden), 0
    for i in tiles(len(hidden), m.rows):
        t = (matmul(m, hidden[i], weight.T) / cap).tanh()
        x, hit = cap * t, torch.arange(len(weight)) == target[i, None]
        lse = logsumexp(m, x, "softmax")
        z = z_loss * lse * lse * m.pick("z-loss-on-ignored-rows", kept[i], 1)
        loss += ((lse - x.where(hit, 0).sum(-1, keepdim=True)) * kept[i] + z).sum() / count
        dx = (x - lse).exp() * (1 + m.pick("z-gradient-not-doubled", 2, 1) * z_loss * lse)
        dx = (dx - hit.float()) * m.pick("cap-slope-missing", 1 - t * t, 1) * kept[i]
        dhidden[i] = matmul(m, dx, weight) / count
        dweight = m.narrow("narrow-dweight", dweight + m.dot(dx.T, hidden[i]) / count)
    return loss, lambda dy: (dy * dhidden, dy * dweight)


def plain_smoothed_cross_entropy(logits, labels, smoothing=0.0):
    return F.cross_entropy(
        logits[:, :-1].float().flatten(0, 1),
        labels[:, 1:].flatten(),
        reduction="none",
        label_smoothing=smoothing,
    )


def _sequences(normal, batch=2, tokens=31, classes=4099):
    logits, labels = 2 * normal(batch, tokens, classes), _targets(batch * tokens, classes)
    labels[2:-1:7] = -100
    return logits, labels.view(batch, tokens)


@subject(
    plain_smoothed_cross_entropy,
    _sequences,
    forward="labels-not-shifted softmax-not-rescaled",
    backward="uniform-term-missing first-cotangent-for-all-rows",
    output_dtype=torch.float32,
    resembles="softmax",
    smoothing=0.1,
)
def shifted_cross_entropy(m, logits, labels, smoothing):
    x, classes = logits[:, :-1].flatten(0, 1), logits.shape[-1]
    target = m.pick("labels-not-shifted", labels[:, 1:], labels[:, :-1]).reshape(-1, 1)
    lse, kept = logsumexp(m, x, "softmax"), target != -100
    loss = lse - (1 - smoothing) * x.gather(1, target * kept)
    loss -= smoothing / classes * row_sums(m, x, "logits")

    def backward(dy):
        dx = (x - lse).exp() - m.pick("uniform-term-missing", smoothing / classes, 0)
        dx -= (1 - smoothing) * (torch.arange(classes) == target)
        dx *= m.pick("first-cotangent-for-all-rows", dy[:, None], dy[0]) * kept
        return F.pad(dx.view(len(logits), -1, classes), (0, 0, 0, 1))

    return (loss * kept)[:, 0], backward


def _student_and_teacher(normal, rows=53, classes=3001):
    return 2 * normal(rows, classes), 2 * normal(rows, classes).detach()


def plain_kl(student, teacher, temperature=1.0):
    log_q = F.log_softmax(student.float() / temperature, dim=-1)
    p = F.softmax(teacher.float() / temperature, dim=-1)
    return F.kl_div(log_q, p, reduction="batchmean") * temperature**2


@subject(
    plain_kl,
    _student_and_teacher,
    forward="student-pads-with-zero terms-drops-partial-tile",
    backward="temperature-not-divided-out cotangent-ignored",
    output_dtype=torch.float32,
    resembles="softmax",
    temperature=2.0,
)
def kl_from_logits(m, student, teacher, temperature):
    s, t, scale = student / temperature, teacher / temperature, temperature**2 / len(student)
    log_q, log_p = s - logsumexp(m, s, "student"), t - logsumexp(m, t, "teacher")

    def backward(dy):
        factor = scale / m.pick("temperature-not-divided-out", temperature, 1)
        return m.pick("cotangent-ignored", dy, 1) * factor * (log_q.exp() - log_p.exp())

    return row_sums(m, log_p.exp() * (log_p - log_q), "terms").sum() * scale, backward


def plain_jensen_shannon(student, teacher, beta=0.5):
    log_q, log_p = student.float().log_softmax(-1), teacher.float().log_softmax(-1)
    log_m = torch.logsumexp(torch.stack([log_p + math.log(beta), log_q + math.log(1 - beta)]), 0)
    to_teacher = (log_p.exp() * (log_p - log_m)).sum(-1)
    to_student = (log_q.exp() * (log_q - log_m)).sum(-1)
    return (beta * to_teacher + (1 - beta) * to_student).mean()


@subject(
    plain_jensen_shannon,
    _student_and_teacher,
    forward="mixture-weights-swapped narrow-terms",
    backward="softmax-term-missing projection-drops-partial-tile",
    output_dtype=torch.float32,
    resembles="softmax",
    beta=0.3,
)
def jensen_shannon(m, student, teacher, beta):
    log_q = student - logsumexp(m, student, "student")
    log_p = teacher - logsumexp(m, teacher, "teacher")
    share, top = m.pick("mixture-weights-swapped", beta, 1 - beta), torch.maximum(log_p, log_q)
    log_m = top + (share * (log_p - top).exp() + (1 - share) * (log_q - top).exp()).log()
    dlog_q = (1 - beta) * log_q.exp() * (log_q - log_m)
    terms = beta * log_p.exp() * (log_p - log_m) + dlog_q

    def backward(dy):
        projection = m.pick("softmax-term-missing", row_sums(m, dlog_q, "projection"), 0)
        return dy / len(student) * (dlog_q - log_q.exp() * projection)

    return row_sums(m, terms, "terms").sum() / len(student), backward


def plain_log_prob(logits, tokens, temperature=1.0):
    x = logits.float() / temperature
    x = x - x.max(dim=-1, keepdim=True).values
    log_p = x - x.exp().sum(-1, keepdim=True).log()
    return log_p.gather(-1, tokens.unsqueeze(-1)).squeeze(-1), -(log_p.exp() * log_p).sum(-1)


@subject(
    plain_log_prob,
    lambda normal, rows=47, classes=5003: (2 * normal(rows, classes), _targets(rows, classes)),
    forward="gathered-logit-not-tempered narrow-logsumexp",
    backward="entropy-term-missing target-missed-in-last-tile",
    output_dtype=torch.float32,
    resembles="softmax",
    temperature=0.9,
)
def log_prob_and_entropy(m, logits, tokens, temperature):
    x = logits / temperature
    lse = m.narrow("narrow-logsumexp", logsumexp(m, x, "softmax"))
    p = (x - lse).exp()
    entropy = -row_sums(m, p * (x - lse), "entropy")
    chosen = m.pick("gathered-logit-not-tempered", x, logits).gather(1, tokens[:, None])

    def backward(dlog_p, dentropy):
        hit = torch.arange(x.shape[1]) == tokens[:, None]
        hit = m.pick("target-missed-in-last-tile", hit, hit & ~tail(x, 512))
        spread = p * (x - lse + m.pick("entropy-term-missing", entropy, 0))
        return (dlog_p[:, None] * (hit.float() - p) - dentropy[:, None] * spread) / temperature

    return ((chosen - lse)[:, 0], entropy[:, 0]), backward
