"""Seeded damage to files: to their bytes, and to the structure that the bytes stand for."""

import io
import json
import zipfile

import numpy as np
import onnx

NUMBERS = (0, 1, -1, 2, 3, 7, 64, -100, 1 << 40)
VALUES = (*NUMBERS, 0.5, 1e300, float("nan"), "", "x", "<f8", "<i8", "|b1", True, None, [], [0], [1, 1], {})
OPERATORS = ("Add", "Mul", "MatMul", "Gemm", "Conv", "Relu", "Concat", "Reshape", "Softmax", "Pad", "Identity", "If")
SETTINGS = ("-1", "0", "99", "nan", "1e400", "true", '""', '"float"', '"share"', '"observe"', '"fill"', '"propagate"',
            '"all"', '"conv"', '"table"', '"matrix"', '"recurrent"', '"*"', '"["', "[]", "[0]", "[5]", "[1, 2]", "{}",
            "{ a = 1 }", "[{ a = [] }]", "1979-05-27")  # fmt: skip


def of_bytes(raw, rng):
    raw = bytearray(raw)
    # Half of the changes fall near an end, where headers and directories are.
    at = rng.choice([rng.randrange(len(raw)), rng.randrange(-300, 900) % len(raw)])
    match rng.randrange(6):
        case 0:
            del raw[at:]
        case 1:
            del raw[at : at + rng.randint(1, 16)]
        case 2:
            raw[at:at] = rng.randbytes(rng.randint(1, 8))
        case _:
            raw[at] ^= 1 << rng.randrange(8)
    return bytes(raw)


def of_model(raw, rng):
    model = onnx.load_from_string(raw)
    graph = model.graph
    node, weight = rng.choice(graph.node), rng.choice(graph.initializer)
    declared = rng.choice([*graph.input, *graph.output])
    names = ["", "absent", graph.input[0].name, weight.name, *(name for n in graph.node for name in n.output)]
    array = onnx.numpy_helper.to_array(weight)
    match rng.randrange(15):
        case 0:
            node.op_type = rng.choice(OPERATORS)
        case 1 if node.input:
            node.input[rng.randrange(len(node.input))] = rng.choice(names)
        case 2:
            rng.choice([node.input, node.output]).append(rng.choice(names))
        case 3:
            del rng.choice([node.input, node.output, node.attribute])[-1:]
        case 4:
            graph.node.remove(node)
        case 5 if found := [attribute for n in graph.node for attribute in n.attribute]:
            attribute = rng.choice(found)
            if attribute.ints:
                attribute.ints[rng.randrange(len(attribute.ints))] = rng.choice(NUMBERS[:-1])
            else:
                attribute.CopyFrom(onnx.helper.make_attribute(attribute.name, rng.choice([*NUMBERS, 0.5, "x", [1]])))
        case 6:
            changed = rng.choice([array.ravel(), array.T, array[None], array.ravel()[:0], array.astype(np.float16)])
            weight.CopyFrom(onnx.numpy_helper.from_array(changed, weight.name))
        case 7 | 8 if array.dtype == np.float32:
            changed, value = array.copy(), rng.choice([np.nan, np.inf, 0, 3e38, -1e20, 1e-42])
            changed.flat[rng.choice([slice(None), 0])] = value
            weight.CopyFrom(onnx.numpy_helper.from_array(changed, weight.name))
        case 9:
            declared.type.tensor_type.elem_type = rng.randrange(30)
        case 10:
            rng.choice(declared.type.tensor_type.shape.dim).dim_value = rng.choice(NUMBERS)
        case 11:
            model.opset_import[0].version = rng.randrange(31)
        case 12:
            rng.choice([graph.input, graph.output]).add(name=rng.choice(names), type=declared.type)
        case 13:
            owner, field = rng.choice(
                [(declared, "type"), (declared.type.tensor_type, "shape"), (model, "ir_version"), (weight, "raw_data")]
            )
            owner.ClearField(field)
        case _:
            rng.choice([node, weight, declared]).name = rng.choice(names)
    return model.SerializeToString()


def of_json(text, rng):
    document = holder = json.loads(text)
    while True:
        key = rng.choice(list(holder) if isinstance(holder, dict) else range(len(holder)))
        if not (isinstance(holder[key], dict | list) and holder[key] and rng.random() < 0.85):
            break
        holder = holder[key]
    if rng.random() < 0.2:
        del holder[key]
    else:
        holder[key] = rng.choice(VALUES)
    return json.dumps(document)


def of_decisions(raw, rng):
    model = onnx.load_from_string(raw)
    entry = next(entry for entry in model.metadata_props if entry.key == "qtool.decisions")
    entry.value = of_json(entry.value, rng)
    return model.SerializeToString()


def of_calibration(raw, rng):
    """The archive stays sound, so that its checksums catch nothing."""
    with zipfile.ZipFile(io.BytesIO(raw)) as source, zipfile.ZipFile(result := io.BytesIO(), "w") as archive:
        chosen = source.namelist()[rng.random() < 0.2]
        for name in source.namelist():
            change = of_json if name.endswith(".json") else of_bytes
            archive.writestr(name, change(source.read(name), rng) if name == chosen else source.read(name))
    return result.getvalue()


def of_config(raw, rng):
    lines = raw.decode().splitlines()
    at = rng.choice([index for index, line in enumerate(lines) if "=" in line])
    if rng.random() < 0.2:
        lines.insert(rng.randrange(len(lines)), lines.pop(at))
    else:
        lines[at] = f"{lines[at].partition('=')[0]}= {rng.choice(SETTINGS)}"
    return "\n".join(lines).encode()


def of_array(raw, rng):
    array = np.load(io.BytesIO(raw))
    shapes = [array[:0], array[:1], array[0], array[None], array.T, array.ravel(), array.flat[0], array[..., :1]]
    scaled = [array * np.float64(factor) for factor in (0, 1e-44, 1e-20, 1e19, 5e37, 1e300, np.nan)]
    types = [array.astype(kind) for kind in (bool, np.int8, np.float16, ">f8", np.complex64, str, object)]
    np.save(result := io.BytesIO(), rng.choice([*shapes, *scaled, *types]))
    return result.getvalue()
