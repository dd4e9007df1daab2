"""Puts jaxgate's layers into an ordinary Flax model, with its own optimizer and training loop."""

import flax.linen as nn
import jax
import optax
from sklearn.datasets import load_digits

import jaxgate
from jaxgate.testing import assert_frozen_gates_hold


class Classifier(nn.Module):
    frozen_gate: bool = False

    @nn.compact
    def __call__(self, x: jax.Array, *, train: bool) -> jax.Array:
        x = nn.Conv(16, (3, 3))(x)
        # This line was nn.BatchNorm(use_running_average=not train, momentum=0.9).
        x = jaxgate.IEBN(use_running_average=not train, momentum=0.9, frozen_gate=self.frozen_gate)(x)
        x = jaxgate.QuotientBlock(32, strides=2)(jaxgate.quotient_activation(x, 1.8), train=train)
        x = jaxgate.MultiHeadAttention(num_heads=4)(x)
        return nn.Dense(10)(x.reshape(len(x), -1))


def main() -> float:
    digits = load_digits()
    images, labels = digits.images[..., None] / 16, digits.target
    model, optimizer = Classifier(), optax.adamw(3e-3)
    initial = variables = jax.jit(model.init, static_argnames="train")(
        jax.random.key(0), images[:2], train=False
    )

    @jax.jit
    def step(variables: dict, opt_state: optax.OptState, x: jax.Array, y: jax.Array) -> tuple:
        def loss(params: dict) -> tuple:
            logits, updated = model.apply(
                variables | {"params": params}, x, train=True, mutable="batch_stats"
            )
            return optax.softmax_cross_entropy_with_integer_labels(logits, y).mean(), updated

        grads, updated = jax.grad(loss, has_aux=True)(variables["params"])
        updates, opt_state = optimizer.update(grads, opt_state, variables["params"])
        return {"params": optax.apply_updates(variables["params"], updates), **updated}, opt_state

    opt_state = optimizer.init(variables["params"])
    for start in list(range(0, 1500, 50)) * 4:
        variables, opt_state = step(
            variables, opt_state, images[start : start + 50], labels[start : start + 50]
        )
    logits = jax.jit(model.apply, static_argnames="train")(variables, images[1500:], train=False)

    # In your own tests: the control's gate really does stay put under this optimizer.
    assert_frozen_gates_hold(Classifier(frozen_gate=True), initial, images[:8], optimizer)
    return float((logits.argmax(-1) == labels[1500:]).mean())


if __name__ == "__main__":
    print(f"held-out accuracy {main():.1%}")
