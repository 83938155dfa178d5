"""The products of LLaDA-8B's MLP with packed weights in microseconds, beside those in bfloat16."""

import argparse
from unittest import mock

import torch

from benchmarks.attention import microseconds, randn
from sangam.engine.startup import open_device
from sangam.kernels.packed import launch
from sangam.kernels.packed.codes import AT_LOAD, Scheme
from sangam.kernels.packed.matrix import PackedMatrix
from sangam.kernels.select import select_kernels

SCHEMES = AT_LOAD | {"nvfp4": Scheme("fp4", 16, torch.float8_e4m3fn), "block-fp8": Scheme("fp8", 128)}
PRODUCTS = {"silu": (24576, 4096), "add": (4096, 12288)}
COPIES = 4  # of the weights, so that they are not read from the L2 cache


def measure(kernels, scheme, rows, epilogue):
    outputs, inputs = PRODUCTS.get(epilogue, PRODUCTS["silu"])
    x, out = randn(rows, inputs), randn(rows, outputs // 2 if epilogue == "silu" else outputs)
    if scheme is None:
        dense, wide = [randn(outputs, inputs) for _ in range(COPIES)], randn(rows, outputs)
        return microseconds(lambda copy: torch.mm(x, dense[copy].T, out=wide), layers=COPIES)
    weights = [PackedMatrix.new(scheme, (outputs, inputs), inputs, x.device) for _ in range(COPIES)]
    for weight in weights:
        weight.words.random_()
    if epilogue == "unpack":
        dense = randn(outputs, inputs)
        return microseconds(lambda copy: kernels.unpack(weights[copy], dense), COPIES)
    return microseconds(lambda copy: kernels.matmul_packed(x, weights[copy], None, out, epilogue), COPIES)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--schemes", nargs="+", choices=SCHEMES, default=list(SCHEMES))
    parser.add_argument("--rows", nargs="+", type=int, default=[4, 32, 128, 512])
    parser.add_argument("--tiles", nargs="+", default=[], help="other tiles to time, such as 32,128,4,4,2")
    arguments = parser.parse_args()
    kernels = select_kernels(32, 32, 128, torch.bfloat16, open_device("cuda"))

    def times(scheme, rows):
        return " + ".join(f"{measure(kernels, scheme, rows, epilogue):.0f}" for epilogue in PRODUCTS)

    for name in arguments.schemes:
        print(f"unpacking the first matrix, {name}: {measure(kernels, SCHEMES[name], 1, 'unpack'):.0f}")
    for rows in arguments.rows:
        print(f"{rows} rows on {torch.cuda.get_device_name()}, bfloat16: {times(None, rows)}")
        for name in arguments.schemes:
            print(f"  {name}: {times(SCHEMES[name], rows)}", flush=True)
            for tile in (launch.PackedTile(*map(int, one.split(","))) for one in arguments.tiles):
                with mock.patch.object(launch, "choose_tile", return_value=tile):
                    print(f"    {tile}: {times(SCHEMES[name], rows)}", flush=True)


if __name__ == "__main__":
    main()
