"""Each strategy as its paper writes it, with a server and clients. It shares no code with the package."""

import numpy as np


def local_sgd(x, gradient, steps, rate, rho):
    """The last point, and the sum of the gradients' coefficients in the move, which is FedNova's |a|."""
    y, velocity, coefficient, a = x.copy(), 0, 0, 0
    for _ in range(steps):
        velocity, coefficient = rho * velocity + gradient(y), rho * coefficient + 1
        y, a = y - rate * velocity, a + coefficient
    return y, a


def run(strategy, x, gradients, steps, p, rounds, rate, rho=0.0, mu=0.0, eta=0.0, b1=0.9, b2=0.99, tau=1e-3):
    """`p` are the clients' weights, and `rho` the momentum of their SGD."""
    c, c_i = np.zeros_like(x), [np.zeros_like(x) for _ in p]
    m, v = np.zeros_like(x), np.full_like(x, tau**2)
    for _ in range(rounds):
        ys, a, delta_c = [], [], []
        for i, g in enumerate(gradients):
            objective = {
                "fedprox": lambda y, g=g, x=x: g(y) + mu * (y - x),
                "scaffold": lambda y, g=g, own=c_i[i], c=c: g(y) - own + c,
            }.get(strategy, g)
            y, a_i = local_sgd(x, objective, steps[i], rate, rho)
            new = c_i[i] - c + (x - y) / (a_i * rate)
            ys.append(y), a.append(a_i), delta_c.append(new - c_i[i])
            c_i[i] = new
        delta = p @ (np.array(ys) - x)
        c = c + p @ np.array(delta_c)
        if strategy == "fednova":
            d = [(x - y) / (rate * a_i) for y, a_i in zip(ys, a, strict=True)]
            x = x - (p @ a) * rate * (p @ np.array(d))
        elif strategy in ("fedadam", "fedyogi"):
            m = b1 * m + (1 - b1) * delta
            if strategy == "fedadam":
                v = b2 * v + (1 - b2) * delta**2
            else:
                v = v - (1 - b2) * delta**2 * np.sign(v - delta**2)
            x = x + eta * m / (np.sqrt(v) + tau)
        else:
            x = x + delta
    return x
