"""micrograd's two graphs, with exact values and gradients."""

import truestep


def small(a, b):
    c = (a + b).named("c")
    return (c + c + 1).named("d")


def large(a, b):
    c = a + b
    d = a * b + b**3
    c = c + c + 1
    c = c + 1 + c - a
    d = d + 2 * d + (b + a).relu()
    d = d + 3 * d + (b - a).relu()
    e = (c.named("c") - d.named("d")).named("e")
    f = (e**2).named("f")
    return (f / 2 + 10 / f).named("g")


def differentiate(function, a=-4, b=2):
    graph = truestep.trace(function, a, b)
    return graph.vjp(graph.init("exact"), a, b, keep=True)


if __name__ == "__main__":
    print(differentiate(small).tree(depth=3))
    run = differentiate(large)
    print(f"\ng = {truestep.rationals(run.output)}")
    for name in ("a", "b"):
        print(f"dg/d{name} = {truestep.rationals(run[name].grad)}")
