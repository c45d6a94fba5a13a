"""Seeded random graphs from the rule table's operators, and random configs for them.

Every step keeps its tensor's shape and rough magnitude, so any tensor can meet any other.
"""

import random

import numpy as np
from nets import IMAGE, ROWS, TOKENS, WIDTH, Net, floats
from onnx import numpy_helper
from written import FULL, every_node, override


class RandomNet:
    def __init__(self, seed, open_axes=False):
        self.dice = random.Random(seed)
        self.net = Net(seed, opset=self.dice.choice([13, 17, 19, 21]))
        self.shape = self.dice.choice([IMAGE, IMAGE, TOKENS, ROWS])
        self.rank, self.axis = len(self.shape), 1 if self.shape is IMAGE else len(self.shape) - 1
        fixed = self.dice.random() < 0.5 and not open_axes
        self.x = self.net.input(self.shape) if fixed else self.dynamic_input(open_axes)
        self.flag, self.weights, self.depth = None, {}, 0
        self.tensors = [self.x]
        for _ in range(self.dice.randint(3, 9)):
            self.tensors.append(self.step(self.dice.choice(self.tensors[-2:])))
        read = {name for node in every_node(self.net.model(self.tensors[-1]).graph) for name in node.input}
        self.outputs = [name for name in self.tensors[1:] if name not in read or self.dice.random() < 0.12]

    def dynamic_input(self, open_axes):
        batch, *rest = self.shape
        axes = [f"axis{i}" if open_axes and i != self.axis else size for i, size in enumerate(rest, 1)]
        return self.net.input(("batch", *axes), draw=lambda rng, i: rng.standard_normal((batch + i % 3, *rest)))

    def config(self):
        """The rule table as written, or a mix of choices such as a search makes."""
        dice = self.dice
        if dice.random() < 0.3:
            return FULL
        settings = ["smoothing = 0.5", "equalize = true", 'ranges = "dynamic"', 'rounding = "compensated"']
        text = FULL + "[layers]\n" + "".join(f"{line}\n" for line in settings if dice.random() < 0.25)
        text += "[prepare]\nskip = []\n" * (dice.random() < 0.5)
        changes = [
            {"path": "float"}, {"path": "float"}, {"path": "float", "store": True}, {"smoothing": 0.5},
            {"equalize": True}, {"ranges": "dynamic"}, {"rounding": "compensated"},
        ]  # fmt: skip
        for node in every_node(self.net.model(*self.outputs).graph):
            if node.op_type != "Identity" and dice.random() < 0.2 and node.name.startswith("_"):
                text += override(name=node.name, **dice.choice(changes))
        return text

    def step(self, x):
        steps = [self.layer] * 7 + [self.unary] * 3 + [self.binary] * 3 + [self.move] * 2
        steps += [self.with_constant, self.with_constant, self.join, self.fill, self.fill, self.special]
        return self.dice.choice(steps + [self.subgraph] * (self.depth < 2))(x)

    def op(self, op, *inputs, **attributes):
        """A node that is still there after `prepare`, so that a config can name it."""
        return self.net.node(op, *inputs, name=f"_{op}{self.dice.getrandbits(30)}", **attributes)

    def other(self):
        return self.dice.choice(self.tensors[-4:])

    def weight(self, kind, make):
        if kind not in self.weights or self.dice.random() < 0.7:
            self.weights[kind] = self.net.constant(make())
        return self.weights[kind]

    def layer(self, x, fan_in=WIDTH):
        net, dice = self.net, self.dice
        bias = [self.weight("bias", lambda: net.random(WIDTH, spread=0.3))] * (dice.random() < 0.7)
        if self.rank == 4 and fan_in == WIDTH and dice.random() < 0.2:
            y = self.op("Conv", x, self.weight("depthwise", lambda: net.kernel(1)), *bias, pads=[1] * 4, group=WIDTH)
        elif self.rank == 4:
            y = self.op("Conv", x, self.weight(fan_in, lambda: net.kernel(fan_in)), *bias, pads=[1] * 4)
        elif self.rank == 2 and fan_in == WIDTH and dice.random() < 0.6:
            y = self.op("Gemm", x, self.weight(fan_in, net.matrix), *bias, transB=dice.randint(0, 1))
        else:
            y = self.op("MatMul", x, self.weight(fan_in, lambda: net.matrix(fan_in)))
            y = self.op("Add", *dice.sample([y, *bias], 2)) if bias else y
        return self.op("Relu", y) if dice.random() < 0.3 else y

    def unary(self, x):
        return self.dice.choice([
            lambda: self.op("Relu", x),
            lambda: self.op("Clip", x, *self.dice.choice([(0.0, 6.0), (-1.0, 1.5), (0.25, 4.0), (None, 1.0)])),
            lambda: self.op("Sigmoid", x),
            lambda: self.op("LeakyRelu", x, alpha=0.2),
            lambda: self.op("Tanh", x),
            lambda: self.op("Mul", x, self.op("Sigmoid", x)),
            lambda: self.op("Mul", self.op("Softmax", x, axis=-1), 4.0),
        ])()  # fmt: skip

    def binary(self, x):
        op = self.dice.choice(["Add", "Add", "Add", "Mul", "Max", "Min"])
        other = self.op("Sigmoid", self.other()) if op == "Mul" else self.other()
        return self.op(op, *self.dice.sample([x, other], 2))

    def with_constant(self, x):
        per_channel = 1 + self.net.random(WIDTH, *[1] * (self.rank - 1 - self.axis), spread=0.2)
        constant = self.dice.choice([0.5, -1.5, 2.0, per_channel])
        op = self.dice.choice(["Add", "Mul", "Sub", "Div"])
        return self.op(op, constant, x) if op != "Div" and self.dice.random() < 0.3 else self.op(op, x, constant)

    def join(self, x):
        other = self.other() if self.dice.random() < 0.7 else self.filled_like(x)
        return self.layer(self.op("Concat", x, other, axis=self.axis), 2 * WIDTH)

    def filled_like(self, x):
        return self.net.ConstantOfShape(self.net.Shape(x), value=numpy_helper.from_array(floats([0.75])))

    def move(self, x):
        net, last, axis = self.net, self.rank - 1, self.axis
        turned = [last, *range(1, last), 0]

        def swapped_halves():
            first, second = self.op("Split", x, [WIDTH // 2] * 2, axis=axis, outputs=2)
            return self.op("Concat", second, first, axis=axis)

        return self.dice.choice([
            lambda: net.Transpose(self.unary(net.Transpose(x, perm=turned)), perm=turned),
            lambda: self.op("Reshape", self.op("Flatten", x), [-1, *self.shape[1:]]),
            lambda: self.op("Reshape", x, net.Shape(self.other())),
            lambda: self.op("Squeeze", self.op("Unsqueeze", x, [1]), [1]),
            lambda: self.op("Slice", x, [-1], [-99], [axis], [-1]),
            lambda: self.op("Gather", x, net.rng.permutation(WIDTH), axis=axis),
            lambda: self.op("Slice", self.op("Tile", x, [1] * last + [2]), [1], [1 + self.shape[-1]], [-1]),
            swapped_halves,
        ])()  # fmt: skip

    def fill(self, x):
        net, value = self.net, self.dice.choice([0.0, 0.5, -2.0, 3.0])

        def padded():
            mode = self.dice.choice(["constant", "constant", "reflect", "edge"])
            fill = [value] * (mode == "constant" and value != 0)
            if net.opset > 18 and self.dice.random() < 0.3:
                wide = self.op("Pad", x, [2, 0], *(fill or [None]), [-1], mode=mode)
            else:
                wide = self.op("Pad", x, [0] * (self.rank - 1) + [2] + [0] * self.rank, *fill, mode=mode)
            return self.op("Slice", wide, [0], [-2], [-1])

        return self.dice.choice([
            padded,
            lambda: self.op("Where", net.Greater(self.x, 0.5), value, x),
            lambda: self.op("Where", net.Greater(self.x, 0.0), x, self.other()),
            lambda: self.op("Where", net.Greater(self.x, 0.5), self.filled_like(x), x),
            lambda: self.op("Relu", self.op("Where", net.Greater(self.x, 1.0), -1e9, x)),
            lambda: self.op("ScatterND", x, [[0]], np.full((1, *self.shape[1:]), value, np.float32)),
        ])()  # fmt: skip

    def special(self, x):
        net, same = self.net, {"kernel_shape": [3, 3], "pads": [1] * 4}

        def attention():
            keys = net.Transpose(self.other(), perm=[0, 2, 1])
            return self.op("MatMul", self.op("Softmax", net.Mul(self.op("MatMul", x, keys), 0.05), axis=-1), x)

        def recurrent():
            weights = (net.random(1, 4 * WIDTH, WIDTH, spread=0.3) for _ in range(2))
            return self.op("Squeeze", self.op("LSTM", x, *weights, hidden_size=WIDTH), [1])

        def normalized():
            if net.opset < 17:
                return self.layer(x)
            return self.layer(self.op("LayerNormalization", self.op("Add", x, self.x), 1 + net.random(WIDTH) / 5))

        def resized():
            larger = self.op("Resize", x, None, floats([1, 1, 2, 2]), mode=self.dice.choice(["nearest", "linear"]))
            return self.op("MaxPool", larger, kernel_shape=[2, 2], strides=[2, 2])

        return self.dice.choice({
            4: [
                lambda: self.op("MaxPool", x, **same),
                lambda: self.op("AveragePool", x, **same),
                lambda: self.op("Mul", x, self.op("Sigmoid", self.op("GlobalAveragePool", x))),
                lambda: self.op("ConvTranspose", x, net.kernel(), pads=[1] * 4),
                lambda: self.op("DepthToSpace", self.op("SpaceToDepth", x, blocksize=2), blocksize=2),
                resized,
            ],
            3: [attention, recurrent, normalized, lambda: self.op("MatMul", net.matrix(5, 5), x)],
            2: [normalized, lambda: self.op("MatMul", net.Mul(self.op("Gemm", x, self.other(), transB=1), 0.1), x)],
        }[self.rank])()  # fmt: skip

    def subgraph(self, x):
        self.depth += 1
        if self.dice.random() < 0.6:
            self.flag = self.flag or self.net.flag()
            y = self.net.branch(self.flag, lambda: self.step(self.layer(x)), lambda: self.step(x))
        else:
            y = self.net.repeat(2, x, lambda carried: self.step(self.layer(carried)))
        self.depth -= 1
        return y
