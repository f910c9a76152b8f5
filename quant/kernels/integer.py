"""True INT8 products that torch brings with it."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from quant.formats import Format
from quant.kernels.plain import Codes, Kernel

_ONLY_INT8 = "it multiplies only int8"


class IntMM(Kernel):
    """cuBLAS on CUDA. On a CPU it is exact, but a scalar loop unless there is VNNI."""

    name = "int_mm"

    def obstacle(self, format: Format, device: torch.device) -> str | None:
        return None if format.is_integer else _ONLY_INT8

    def _sums(self, left: Codes, right: Codes) -> Tensor:
        # CUDA needs over 16 rows, and the other two sizes in multiples of 8.
        (rows, length), columns = left.values.shape, len(right.values)
        ours = _padded(left.values, max(17 - rows, 0), -length % 8)
        theirs = _padded(right.values, -columns % 8, -length % 8)
        return torch._int_mm(ours, theirs.T)[:rows, :columns].float()


def _padded(values: Tensor, rows: int, columns: int) -> Tensor:
    return (pad(values, (0, columns, 0, rows)) if rows or columns else values).contiguous()


class OneDNN(Kernel):
    """Unsigned codes times signed ones. Without VNNI, pairs of products are summed in 16 bits and saturate."""

    name = "onednn"

    def obstacle(self, format: Format, device: torch.device) -> str | None:
        if device.type != "cpu":
            return "it runs only on a CPU"
        return None if format.is_integer else _ONLY_INT8

    def _sums(self, left: Codes, right: Codes) -> Tensor:
        zero, columns = int(left.format.largest) + 1, len(right.values)
        unsigned = left.values.contiguous().view(torch.uint8) + zero
        packed = right.values.T.contiguous().to_mkldnn()  # `qlinear_prepack` can take longer than the product.
        ones, zeros = torch.ones(columns, dtype=torch.float32), torch.zeros(columns, dtype=torch.long)
        sums: Tensor = torch.ops.onednn.qlinear_pointwise(
            unsigned, 1.0, zero, packed, ones, zeros, None, 1.0, 0, torch.float32, "none", [], ""
        )
        return sums


class NarrowOneDNN(OneDNN):
    """With either operand in 7 bits, a pair of products is at most 2 * 127 * 127 or 2 * 255 * 63."""

    name = "onednn_7bit"
    is_narrow = True
