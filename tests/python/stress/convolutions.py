"""Random calls of dense convolution, alone and with batch norm."""

import math

import torch
from conv_oracle import TOLERANCE, assert_all_close, in_torch
from torch import nn

from hotlayers.functional import conv2d_stats
from hotlayers.nn import ConvBatchNorm2d, ConvBatchNormChain
from stress.batch_norm import WithNorm
from stress.case import Case, enough_values, holding

CHANNELS_LAST = (0, 2, 3, 1)


class _Convolution(Case):
    def choose_layer(self, draw, work, least_inputs):
        """The channels, the kernel, and the other arguments of a Conv2d."""
        groups = draw.pick(1, 1, 1, 1, 2, 5)
        odd = (draw.randint(1, 5), draw.randint(1, 5))
        kernel = draw.pick((1, 1), (1, 1), (3, 3), (3, 3), odd, odd, (7, 7))
        most = min(600, math.sqrt(work / 30 / groups / math.prod(kernel)))
        least = math.ceil(least_inputs / math.prod(kernel))
        inputs, outputs = groups * draw.size(least, most), groups * draw.size(1, most)
        pair = lambda *choices: (draw.choice(choices), draw.choice(choices))  # noqa: E731
        options = {
            "stride": draw.pick((1, 1), (1, 1), (2, 2), pair(1, 2, 3)),
            "padding": draw.pick((0, 0), (kernel[0] // 2, kernel[1] // 2), pair(0, 1, 2)),
            "dilation": draw.pick((1, 1), (1, 1), pair(1, 2, 3)),
            "groups": groups,
        }
        return inputs, outputs, kernel, options

    def choose_images(self, draw, work, conv, least_pixels):
        """The shapes of the input and the output."""
        pixel_work = conv.weight.numel() + 300 * conv.out_channels
        pixel_work += 100 * conv.in_channels * math.prod(conv.stride)
        pixels = draw.size(least_pixels, work / pixel_work)
        batch = draw.size(1, min(pixels, 9))
        height = draw.size(1, 2 * math.sqrt(pixels / batch))
        steps = height, math.ceil(pixels / batch / height)
        windows = zip(steps, conv.kernel_size, conv.stride, conv.dilation, strict=True)
        extents = [(n - 1) * s + (k - 1) * d + 1 + draw.randrange(s) for n, k, s, d in windows]
        windows = zip(extents, conv.kernel_size, conv.stride, conv.dilation, strict=True)
        outputs = [
            (n + 2 * p - (k - 1) * d - 1) // s + 1
            for (n, k, s, d), p in zip(windows, conv.padding, strict=True)
        ]
        return [batch, conv.in_channels, *extents], [batch, conv.out_channels, *outputs]

    def add_images(self, name, values, rigid=None, differentiable=True):
        order = CHANNELS_LAST if self.draw.chance(0.75) else None
        self.add(name, values, rigid, differentiable, order)

    def compare(self, actual, expected):
        tolerance = TOLERANCE[torch.float16 if self.uses_tf32 else self.dtype]
        assert_all_close([actual], [expected], tolerance)


class Conv2dStats(_Convolution):
    def choose(self, draw, work):
        *sizes, self.options = self.choose_layer(draw, work, least_inputs=1)
        conv = nn.Conv2d(*sizes, **self.options, device="meta")
        shape, _ = self.choose_images(draw, work, conv, least_pixels=1)
        shape[0] *= draw.chance(0.96)
        # A power of two keeps the sums exact.
        scale = 2.0 ** -(conv.weight[0].numel().bit_length() // 2)
        self.add_images("input", draw.coarse(shape, self.dtype), rigid=[1])
        self.add_images("weight", scale * draw.coarse(conv.weight.shape, self.dtype), rigid=[1])
        if draw.chance():
            self.add("bias", draw.coarse([conv.out_channels], self.dtype))
        # A gradient through the sums is rounded on the way, so it must not cancel later.
        self.has_enough_channels = conv.out_channels >= enough_values(self.dtype)
        self.sums_have_gradients = self.has_enough_channels and conv.in_channels >= 8
        self.sums_have_gradients &= math.prod(shape[2:]) >= 32
        self.bad_options = [
            *({"stride": each} for each in (0, -1, (1, 1, 1))),
            *({"padding": each} for each in (-1, "full", (1, 1, 1), 2**40)),
            *({"dilation": each} for each in (0, -2)),
            *({"groups": each} for each in (0, -1, conv.in_channels + 1)),
        ]

    def output_grad(self, output):
        return self.draw.coarse(output.shape, output.dtype) / (1 if output.dim() == 4 else 16)

    def _listed(self, output, *sums):
        sums = [each if self.sums_have_gradients else each.detach() for each in sums]
        # The squares never cancel, and give a few sums their scale.
        return [output, *sums] if self.has_enough_channels else [output, torch.cat(sums)]

    def ours(self, tensors, **options):
        return self._listed(*conv2d_stats(**tensors, **options))

    def exact(self, tensors, outputs, **options):
        output = nn.functional.conv2d(**tensors, **options)
        stored = output + (outputs[0] - output).detach()
        return self._listed(output, stored.sum((0, 2, 3)), stored.square().sum((0, 2, 3)))

    def compare(self, actual, expected):
        if actual.dtype == self.dtype:
            super().compare(actual, expected)
        else:
            assert_all_close([actual], [expected], 1e-5)


class Unit(WithNorm, _Convolution):
    may_have_any_type = ("residual",)

    def choose(self, draw, work):
        # The norm cancels most of the gradient of a weight with fewer inputs.
        *sizes, options = self.choose_layer(draw, work, least_inputs=6)
        self.module = self.add_unit("", nn.Conv2d(*sizes, **options, device="meta"), draw.chance())
        shape, output_shape = self.choose_images(draw, work, self.module.conv, least_pixels=64)
        self.add_images("input", draw.normal(shape, self.dtype), rigid=[1])
        if draw.chance():
            self.add_images("residual", draw.normal(output_shape, self.dtype))

    def __str__(self):
        modes = [each.training for each in self.module.modules() if type(each) is nn.BatchNorm2d]
        return f"{self.module}, training: {modes}\n{super().__str__()}"

    def add_unit(self, path, conv, relu):
        draw, dtype, channels = self.draw, self.dtype, conv.out_channels
        bn = self.choose_norm(nn.BatchNorm2d, channels)
        unit = ConvBatchNorm2d(conv, bn, relu).train(draw.chance(0.7))
        prefix = f"module.{path}"
        # A later batch's norm takes a shift out again, unless a ReLU comes between.
        shift_counts = relu or path != "units.0."

        weight = draw.normal(conv.weight.shape, torch.float32).double()
        weight /= weight.flatten(1).norm(dim=1)[:, None, None, None]
        has_enough = weight.numel() >= enough_values(dtype)
        self.add_images(f"{prefix}conv.weight", weight.to(dtype), [1], has_enough)
        self.add_biases_and_norm(prefix, conv, bn, shift_counts)
        return unit

    def ours(self, tensors):
        unit = holding(self.module, tensors, "module.")
        return self.with_buffers(unit(tensors["input"], tensors.get("residual")), tensors)

    def exact(self, tensors, outputs):
        unit = holding(self.module, tensors, "module.")
        output = in_torch(unit, tensors["input"], tensors.get("residual"), outputs[0] > 0)
        return self.with_buffers(output, tensors)


class Chain(Unit):
    """Two units: the second applies the first one's norm, and a shortcut shares its gradient."""

    def choose(self, draw, work):
        kernel, shortcut = draw.pick(1, 3), draw.pick("none", "identity", "unit")
        most = math.sqrt(work / 64 / (kernel**2 + 2))
        inputs, middle, outputs = (draw.size(24, most) for _ in range(3))
        outputs = inputs if shortcut == "identity" else outputs
        stride = 1 if shortcut == "identity" else draw.pick(1, 2)
        first = nn.Conv2d(inputs, middle, kernel, stride, kernel // 2, device="meta")
        units = [
            self.add_unit("units.0.", first, draw.chance(0.9)),
            self.add_unit("units.1.", nn.Conv2d(middle, outputs, 1, device="meta"), draw.chance()),
        ]
        side = nn.Identity() if shortcut == "identity" else None
        if shortcut == "unit":
            conv = nn.Conv2d(inputs, outputs, 1, stride, device="meta")
            side = self.add_unit("shortcut.", conv, relu=False)
        self.module = ConvBatchNormChain(*units, shortcut=side)
        shape, _ = self.choose_images(draw, work / 3, first, least_pixels=64)
        self.add_images("input", draw.normal(shape, self.dtype), rigid=[1])
        # A later unit's refusal comes after the first has updated its running averages.
        self.rigid_axes = {
            name: axes
            for name, axes in self.rigid_axes.items()
            if name.startswith(("input", "module.units.0."))
        }

    def ours(self, tensors):
        return self.with_buffers(
            holding(self.module, tensors, "module.")(tensors["input"]), tensors
        )

    def exact(self, tensors, outputs):
        first, second = holding(self.module, self.fresh_tensors(), "module.").units
        inner_mask = first(self.tensors["input"]) > 0
        x, side = tensors["input"], holding(self.module, tensors, "module.").shortcut
        residual = in_torch(side, x) if type(side) is ConvBatchNorm2d else side and x
        output = in_torch(second, in_torch(first, x, mask=inner_mask), residual, outputs[0] > 0)
        return self.with_buffers(output, tensors)
