import torch

from hotlayers._sparse.maps import Sites, Status


def raise_on_invalid_rows(sites: Sites, status: torch.Tensor) -> None:
    """Reads back once for a set of sites. With fixed shapes it never does."""
    if not sites.is_checked and not sites.has_fixed_shapes:
        Status(status, sites).read()
        sites.is_checked = True
