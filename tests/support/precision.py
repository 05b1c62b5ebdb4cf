import torch

from halfstep.ops.runtime.backend import backend_of
from halfstep.ops.runtime.tolerance import STOCK_ERROR_MULTIPLE, error_floor


def assert_as_exact_as_stock(ours, stock, exact):
    """`ours` is as close to the fp64 result as stock PyTorch's is, within the table of tolerances."""
    assert ours.shape == exact.shape
    floor = error_floor(ours.dtype, backend_of("any", ours.device))
    spacing = torch.finfo(ours.dtype).smallest_normal * floor  # a subnormal's rounding error does not shrink with it
    finite = exact.to(ours.dtype).isfinite().cpu()
    torch.testing.assert_close(ours.cpu()[~finite], exact.to(ours.dtype).cpu()[~finite], equal_nan=True)
    ours, stock, exact = (tensor.detach().cpu().double()[finite] for tensor in (ours, stock, exact))
    stock_error = (stock - exact).nan_to_num(0, 0, 0)  # stock's overflows do not widen the tolerance
    for order in (2, torch.inf) if exact.numel() else ():
        error = (ours - exact).norm(order)
        allowed = STOCK_ERROR_MULTIPLE * stock_error.norm(order) + (floor * exact.abs() + spacing).norm(order)
        assert error <= allowed, f"error {error:.3g} in the {order}-norm, against {allowed:.3g} allowed"
