"""The batch norm after a dense or a sparse convolution."""

import torch

from stress.case import Case, enough_values


class WithNorm(Case):
    def choose_norm(self, kind, channels):
        draw = self.draw
        return kind(
            channels,
            momentum=draw.pick(0.1, 0.3, None),
            affine=draw.chance(0.8),
            track_running_stats=draw.chance(0.8),
            device="meta",
        )

    def add_biases_and_norm(self, prefix, conv, bn, shift_counts):
        draw, dtype, channels = self.draw, self.dtype, conv.out_channels
        is_wide = channels >= enough_values(dtype)
        shift_counts &= is_wide
        if draw.chance(0.3):
            # Before a batch's norm its gradient is 0, which torch only comes near.
            counts = shift_counts and not bn.training and bn.track_running_stats
            self.add(f"{prefix}conv.bias", draw.normal([channels], dtype, 0.3), None, counts)
        else:
            conv.bias = None

        # Without a bias, a 16-bit mean would put some values exactly on the ReLU's kink.
        if draw.chance() or not bn.affine:
            dtype = torch.promote_types(dtype, torch.float32)
        near_one = lambda: 1 + draw.coarse([channels], dtype) / 4  # noqa: E731
        if bn.affine:
            signs = draw.coarse([channels], dtype).sign()
            self.add(f"{prefix}bn.weight", signs * near_one(), None, is_wide)
            self.add(f"{prefix}bn.bias", draw.coarse([channels], dtype) / 4, None, shift_counts)
        if bn.track_running_stats:
            buffers = {
                "running_mean": draw.normal([channels], dtype, 0.3),
                "running_var": near_one(),
                "num_batches_tracked": torch.tensor(draw.randint(2, 5)),
            }
            for name, values in buffers.items():
                self.add(f"{prefix}bn.{name}", values, differentiable=False)
                self.updated.append(f"{prefix}bn.{name}")
            del self.rigid_axes[f"{prefix}bn.num_batches_tracked"]  # Only training reads it.

    def with_buffers(self, output, tensors):
        return [output, *(tensors[name] for name in self.updated)]
